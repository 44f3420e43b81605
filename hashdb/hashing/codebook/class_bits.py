"""From class sums to the class bits of a hash function, and to the layers that soft ranking reads."""

import numpy as np
from scipy import linalg

from hashdb.hash_function import Floats, HashFunction, Layer
from hashdb.hashing.codebook.class_sums import ClassSums
from hashdb.hashing.codebook.codewords import Codewords
from hashdb.hashing.codebook.hidden_units import Features
from hashdb.hashing.linear import ridge_solve

#: Class scores settle a class bit's soft weight, and its margin only breaks ties.
TIE_BREAK = 1e-3
#: The soft weight that one unit of evidence for a class puts on each class bit. A detail bit's is at most 1.
EVIDENCE = 0.6  # more ranks by class, and less by likeness
#: A multi-label query adds the code that its labels are predicted to have, weighing as this many sure classes.
OWN_CODE = 2.0  # more favours the whole label set over any one shared label
#: The share of the codewords' mean taken off. Scores sum to about one, and at 1 a bit they all share would be noise.
CENTRING = 0.9
#: How far thresholds are staggered, in typical margins. More lets an unsure query land between codewords, where its
#: second guess still counts, and costs a sure one more bits.
STAGGER = 0.2
DECODER_RIDGE = 0.1  # more spreads a class's weight over the bits, and fits the stored codes less closely


def with_class_bits(
    function: HashFunction, sums: ClassSums, codewords: Codewords, ridge: float, random: np.random.Generator
) -> HashFunction:
    """`function`, with a query's class scores carried onto its class bits by a decoder."""
    seen = sums.rows > 0
    if codewords.several_labels:
        decoder = _label_decoder(sums)
    else:
        sums, decoder = sums.balanced(), codewords.words * seen[:, None]
    targets = sums.totals.T @ decoder
    if codewords.several_labels:
        targets += OWN_CODE * sums.codes_by_features().T
    solved, scores = np.hsplit(regress(sums.gram, np.hstack([targets, sums.totals.T]), ridge), [decoder.shape[1]])
    margins = class_margins(solved, sums.gram, None if codewords.several_labels else decoder[seen], random)
    logits = Features(function.feature_map).layer(_logits(scores, sums, codewords.several_labels))
    return with_layers(function, margins, logits, EVIDENCE * (decoder / (np.sqrt(np.mean(decoder[seen] ** 2)) + 1e-12)))


def class_margins(solved: Floats, gram: Floats, words: Floats | None, random: np.random.Generator) -> Floats:
    """A regression onto the class bits, scaled in place to margins near 1. `words` are for one label a row."""
    if words is not None:
        solved[-1] -= CENTRING * words.mean(axis=0)
    solved /= np.sqrt(np.mean(np.sum(solved * (gram @ solved), axis=0)) / gram[-1, -1]) + 1e-12
    if words is not None:
        solved[-1] += STAGGER * (1 - np.abs(words.mean(axis=0))) * random.uniform(-1, 1, words.shape[1])
    return solved


def with_layers(function: HashFunction, margins: Floats, scores: Layer, decoder: Floats) -> HashFunction:
    """`function` keeps its detail bits. `decoder` is (classes, class bits)."""
    layer, detail = (
        Features(function.feature_map).layer(TIE_BREAK * margins),
        function.projection.weights[margins.shape[1] :],
    )
    projection = Layer(np.vstack([layer.weights, detail]), np.pad(layer.bias, (0, len(detail))))
    to_bits = Layer(np.pad(decoder.T, ((0, len(detail)), (0, 0))), np.zeros(len(projection.bias)))
    return HashFunction(function.feature_map, projection, scores=scores, decoder=to_bits)


def regress(gram: Floats, cross: Floats, ridge: float) -> Floats:
    """Ridge regression on features that end in a 1, whose coefficient is left free.

    `ridge` is in rows: the penalty is that many rows' worth of the features' total variance. So it follows the
    features' scale, and fades as rows arrive, down to what covers the rounding of float32 sums.
    """
    rows = gram[-1, -1]
    power = np.trace(gram[:-1, :-1]) / rows
    variance = max(power - np.sum((gram[-1, :-1] / rows) ** 2), 0)
    ridged = gram.copy()
    ridged[np.diag_indices(len(gram) - 1)] += ridge * variance + 1e-5 * rows * power + 1e-6
    factor = linalg.cho_factor(ridged.T, overwrite_a=True, check_finite=False)
    return np.asarray(linalg.cho_solve(factor, cross, check_finite=False))


def _label_decoder(sums: ClassSums) -> Floats:
    """(classes, bits): the weights on a stored code's bits that best tell whether the item has each class."""
    mean = sums.code_gram[-1, :-1] / sums.code_gram[-1, -1]
    scatter = sums.code_gram[:-1, :-1] - np.outer(sums.code_gram[-1, :-1], mean)
    cross = sums.code_totals[:, :-1] - np.outer(sums.code_totals[:, -1], mean)
    decoder = ridge_solve(scatter, cross.T, DECODER_RIDGE).T
    # Least squares shrinks a rare class's weights, which would leave its queries to the common classes.
    return np.asarray(decoder / (np.sqrt(np.mean(decoder**2, axis=1, keepdims=True)) + 1e-12))


def _logits(scores: Floats, sums: ClassSums, several_labels: bool) -> Floats:
    """Class scores as rough log-odds. A steeper `slope` trusts the best class more; a lower `even` admits more."""
    seen = sums.rows > 0
    if several_labels:
        slope, even = 7.0, 0.5
    else:
        own = np.sum(sums.totals.T * scores) / sums.rows.sum()  # a row's mean score for its own class
        slope, even = (2 + np.log(seen.sum())) / own, 0.35 * own
    logits = slope * scores
    logits[-1] = np.where(seen, logits[-1] - slope * even, -50)  # a class with no rows gets no chance
    return logits
