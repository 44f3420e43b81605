"""OH-ELS's W step and Eq. 18, on the paper's arrays transposed. The V and B steps are in `common.likelihood`."""

import numpy as np
from scipy import linalg

from hashdb.hash_function import Floats, Layer
from hashdb.hashing.common.label_sets import Labels
from hashdb.hashing.common.likelihood import signs
from hashdb.hashing.common.ridge import ridge_solve
from hashdb.hashing.rows import Arrays

#: Eq. 16's matrix is singular whenever a chunk has fewer distinct codes than bits.
CLASSIFIER_RIDGE = 0.01
FUNCTION_RIDGE = 0.3  # more suits few rows, and fits their codes less closely
ROUNDING = 1e-6  # the share of its trace that covers a float32 Gram matrix's error


def start_codes(class_codes: Floats, tilt: Floats, labels: Labels) -> Floats:
    """The vote of each row's classes. The small `tilt` breaks ties."""
    return signs(labels @ class_codes + tilt)


def w_step(v: Floats, labels: Labels, rows: Floats, previous: Floats, alpha: float) -> Floats:
    """Eq. 15 for the classes that `previous` has, and Eq. 16 for the rest. Each code stands for `rows` items."""
    weighted = v * rows[:, None]
    gram, cross = v.T @ weighted, labels.T @ weighted
    old = len(previous)
    kept = linalg.solve(gram + alpha * np.eye(len(gram)), (cross[:old] + alpha * previous).T, assume_a="pos")
    return np.vstack([kept.T, ridge_solve(gram, cross[old:].T, CLASSIFIER_RIDGE).T])


def batch_sums(x: Floats, codes: Floats) -> Arrays:
    """One batch's share of G and K in Eq. 18, and of the means that give the bias.

    G is most of a round's time and of the state, so it is float32.
    """
    single = x.astype(np.float32)
    return {"rows": np.array(len(x)), "x": x.sum(0), "b": codes.sum(0), "xx": single.T @ single, "xb": x.T @ codes}


def hash_projection(sums: Arrays) -> Layer:
    """Eq. 18, about the means."""
    mean = sums["x"] / sums["rows"]
    gram = np.outer(-sums["x"], mean)
    gram += sums["xx"]
    # Features that hardly vary leave little but float32's rounding here, which need not be positive definite.
    gram[np.diag_indices_from(gram)] += ROUNDING * np.trace(sums["xx"])
    weights = ridge_solve(gram, sums["xb"] - np.outer(mean, sums["b"]), FUNCTION_RIDGE).T
    return Layer(weights, sums["b"] / sums["rows"] - weights @ mean)
