"""The default learner: concept bits from a codeword for each class, then detail bits from ITQ.

The state holds `codewords`, `several_labels`, `labels` (how many have arrived), a multi-label store's `Landmarks`,
and these for each modality, under names such as `looks.directions.image`:

    rows     how many the lift was fitted on, how many have arrived, and whether this is the anchor
    looks    its own ITQ
    pairs    sums for imitating the anchor's ITQ, in every other modality
    classes  the `ClassSums`
    raw      each class's sum of vectors, for as long as the lift may still be replaced
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from hashdb.bits import Bits
from hashdb.errors import InputError
from hashdb.hash_function import FeatureMap, Floats, HashFunction, Layer, Version
from hashdb.hashing.base import Learner
from hashdb.hashing.codebook_coder import Coder
from hashdb.hashing.codebook_concepts import fit_concepts
from hashdb.hashing.codebook_lift import Features, hidden_units
from hashdb.hashing.codebook_looks import FEWEST_PAIRS, imitated_looks, own_looks, tally_pairs
from hashdb.hashing.codebook_sets import LANDMARKS, Landmarks
from hashdb.hashing.codebook_sums import ClassSums, tally, tally_round
from hashdb.hashing.codewords import Codewords, aligned_words, hadamard_words
from hashdb.hashing.rows import Arrays, Chunk, Rows

#: A lift and its ITQ are fitted on at most this many rows, and this many numbers.
SAMPLE_ROWS = 8192
SAMPLE_VALUES = 2**24
#: What was fixed on fewer rows than this is fixed again if a round brings this many times as many.
FEW_ROWS = 256
OUTGROWN = 3
#: A store counts as multi-label from this many labels a labelled row.
SEVERAL_LABELS = 1.25
MOST_RIVALS = 1024
#: Purposes of random numbers.
HADAMARD, WORDS, LOOKS, UNITS, STAGGER = range(5)


@dataclass(frozen=True)
class CodebookOptions:
    #: The regression's penalty, in rows' worth of the features' variance. More suits noisy labels.
    ridge: float = 0.5
    #: Let a class's old rows fade once its new ones look different.
    forget: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.ridge <= 1e6:
            raise InputError(f"ridge must be from 0 to 1000000, not {self.ridge}.")


class Codebook(Learner):
    Options = CodebookOptions
    default_bits = 128
    has_detail_bits = True

    _coder: Coder

    def advance(self, chunk: Chunk, train: bool) -> Version:
        codewords = self._codewords(chunk, train)
        anchor = self._anchor(chunk)
        names = sorted(chunk.widths, key=lambda name: (name != anchor, name))
        version: Version = {}
        for name in names:
            if train or name not in self.functions:
                version[name] = self._train(chunk, name, anchor, codewords, self.functions | version)
            else:
                self._count(name, chunk.size)
        if (new := len(chunk.class_rows) - chunk.known) and self._concept and len(version) < len(names):
            self.notes.append(
                f"{new} new {'class has its codeword' if new == 1 else 'classes have their codewords'}, "
                "but queries cannot find a class until a round has trained on rows of it."
            )
        functions = self.functions | version
        rivals = self._rivals(chunk, codewords) if len(version) == len(names) else codewords.words[:0]
        self._coder = Coder(self.settings.bits, {name: functions[name] for name in names}, codewords, rivals)
        return version

    def encode(self, rows: Rows) -> Bits:
        return self._coder(rows)

    def __getstate__(self) -> dict[str, Any]:
        """A pickled `encode` travels without the sums."""
        return {"_coder": self._coder}

    @property
    def _concept(self) -> int:
        return self.settings.bits - self.settings.detail_bits

    def _get(self, part: str, modality: str) -> Arrays:
        named = ((key.split(".", 2), array) for key, array in self.state.items())
        return {key[1]: array for key, array in named if key[::2] == [part, modality]}

    def _put(self, part: str, modality: str, arrays: Arrays) -> None:
        for name in self._get(part, modality):
            del self.state[f"{part}.{name}.{modality}"]
        self.state |= {f"{part}.{name}.{modality}": np.asarray(array) for name, array in arrays.items()}

    def _anchor(self, chunk: Chunk) -> str:
        """The modality that the detail bits describe."""
        anchors = [name for name in self.functions if self._get("rows", name)["anchor"]]
        return anchors[0] if anchors else "image" if "image" in chunk.widths else next(iter(chunk.widths))

    def _codewords(self, chunk: Chunk, train: bool) -> Codewords:
        words = self.state.get("codewords", np.zeros((0, self._concept))).astype(np.float32)
        several = bool(self.state.get("several_labels", False))
        earlier, arriving = int(self.state.get("labels", 0)), int(chunk.class_rows.sum())
        if self._concept and arriving and (not earlier or (train and _outgrown(earlier, arriving))):
            sample = chunk.sample(_sample_size(chunk), lambda rows: rows.labelled)
            several = sample.labels.nnz >= SEVERAL_LABELS * len(sample)
            if not earlier and self.functions:
                words = self._words_for_late_labels(sample)
        codewords = Codewords(words, several)
        if len(words) < len(chunk.class_rows):
            preferred = hadamard_words(self._concept, self.random(HADAMARD))
            codewords = codewords.extended(len(chunk.class_rows), preferred, self.random(WORDS, chunk.round))
        self.state |= {
            "codewords": codewords.words.astype(np.int8),
            "several_labels": np.array(several),
            "labels": np.array(earlier + arriving),
        }
        return self._with_set_codes(codewords, chunk, train) if several else codewords

    def _with_set_codes(self, codewords: Codewords, chunk: Chunk, train: bool) -> Codewords:
        """A round that does not train keeps the landmarks, and so gives each label set the code it last had."""
        landmarks = Landmarks.unpacked(self.state, codewords)
        if chunk.class_rows.any() and (train or not len(landmarks.keys)):
            landmarks = landmarks.renewed(chunk.sample(LANDMARKS, lambda rows: rows.labelled), codewords)
            self.state |= landmarks.packed()
        return replace(codewords, set_codes=landmarks.coder(codewords)) if len(landmarks.keys) else codewords

    def _words_for_late_labels(self, sample: Rows) -> Floats:
        """Items stored before any label have looks for concept bits. Codewords near those keep them within reach."""
        self.notes.append(
            "These are the store's first labels. The items already stored were coded by looks alone, "
            "and would be found more often after a rebuild."
        )
        means = np.zeros((sample.labels.shape[1], self._concept))
        for name in sorted(sample.present.keys() & self.functions.keys()):
            rows = sample.take(sample.present[name])
            means += rows.labels.T @ (2.0 * self.functions[name].encode(rows.vectors[name])[:, : self._concept] - 1)
        return aligned_words(means) if len(means) <= self._concept and means.any() else means[:0]

    def _rivals(self, chunk: Chunk, codewords: Codewords) -> Floats:
        """The codes whose items may crowd an item with other labels out of its own results.

        Nothing helps if the detail bits are too few to tell items apart.
        """
        if not self._concept or self.settings.detail_bits < max(32, self._concept / 2):
            return codewords.words[:0]
        if codewords.set_codes is not None:
            return codewords.set_codes.anchors.codes.astype(np.float32)
        return codewords.words[np.argsort(-chunk.class_rows, kind="stable")[:MOST_RIVALS]]

    def _train(self, chunk: Chunk, name: str, anchor: str, codewords: Codewords, newest: Version) -> HashFunction:
        options = CodebookOptions(**self.settings.own)  # type: ignore[arg-type]
        lift = self._lift(chunk, name, anchor, codewords)
        features = Features(lift)
        looks = self._looks(chunk, name, features, anchor, newest)
        weights = np.pad(looks, ((0, 0), (0, 0 if lift.hidden is None else len(lift.hidden.bias))))
        bias = np.zeros(len(weights))
        sums = None if lift.hidden is None else self._class_sums(chunk, name, features, codewords, options.forget)
        if sums is None:
            return HashFunction(lift, Layer(weights, bias))

        concepts = fit_concepts(sums, codewords, options.ridge, self.random(STAGGER, chunk.round))
        margins = features.layer(concepts.margins)
        weights[: self._concept], bias[: self._concept] = margins.weights, margins.bias
        function = HashFunction(lift, Layer(weights, bias))
        if concepts.logits is None or concepts.decoder is None:
            return function
        decoder = Layer(np.pad(concepts.decoder.T, ((0, self.settings.detail_bits), (0, 0))), np.zeros(len(bias)))
        return replace(function, scores=features.layer(concepts.logits), decoder=decoder)

    def _lift(self, chunk: Chunk, name: str, anchor: str, codewords: Codewords) -> FeatureMap:
        """The modality's lift: the one it has, unless that is outgrown or lacks the units that labels now need."""
        lift = self.functions[name].lift if name in self.functions else None
        earlier = int(self._get("rows", name).get("arrived", 0))
        needs_units = codewords.words.size > 0 and (lift is None or lift.hidden is None)
        if lift is not None and not needs_units and not _outgrown(earlier, chunk.size):
            self._count(name, chunk.size)
            return lift

        sample = chunk.sample(_sample_size(chunk), lambda rows: rows.present[name]).vectors[name]
        if lift is None or _outgrown(earlier, len(sample)):
            lift = self._start(name, anchor, sample, earlier)
        else:
            self._count(name, chunk.size)
        if lift.hidden is None and codewords.words.size:
            lift = replace(lift, hidden=hidden_units(lift(sample).astype(np.float32), self.random(UNITS)))
            self._carry_classes(name, Features(lift), codewords)
        return lift

    def _start(self, name: str, anchor: str, sample: Floats, earlier: int) -> FeatureMap:
        """Fix the modality's centre and ITQ, in its first round or in place of those from a few `earlier` rows."""
        lift = FeatureMap(sample.mean(axis=0, dtype=np.float64), unit=True)
        before = self._get("looks", name).get("directions")
        looks = own_looks(lift(sample).astype(np.float32), self.settings, self.random(LOOKS), before)
        self._put("looks", name, {"directions": looks.astype(np.float32)})
        counts = {"fitted": len(sample), "arrived": earlier + len(sample), "anchor": name == anchor}
        self._put("rows", name, {key: np.array(count) for key, count in counts.items()})
        for stale in self.functions if name == anchor else [name]:
            self._put("pairs", stale, {})
        if earlier:
            self.notes.append(
                f"The {name} function was fitted afresh, since the first rounds had only {earlier} rows. "
                "Those items keep coarser codes until a rebuild."
            )
        return lift

    def _count(self, name: str, arriving: int) -> None:
        """Warn at each tenfold growth of a store whose lift is fixed for good on a few rows."""
        rows = self._get("rows", name)
        fitted, earlier = int(rows["fitted"]), int(rows["arrived"])
        self._put("rows", name, rows | {"arrived": np.array(earlier + arriving)})
        if fitted < FEW_ROWS and any(earlier < FEW_ROWS * 4 * 10**step <= earlier + arriving for step in range(7)):
            self.notes.append(
                f"The {name} function was fitted on only {fitted} rows, and about {earlier + arriving:,} have "
                "arrived. A rebuild would give better codes."
            )

    def _carry_classes(self, name: str, features: Features, codewords: Codewords) -> None:
        """Sums under an old lift mean nothing under a new one, so each class starts again from its mean vector."""
        self._put("classes", name, {})
        if raw := self._get("raw", name):
            present = np.flatnonzero(raw["rows"])
            labels = sparse.eye_array(len(raw["rows"]), format="csr")[present]
            means = raw["vectors"][present] / raw["rows"][present, None]
            self._put(
                "classes",
                name,
                ClassSums.first(tally(features(means), labels, raw["rows"][present], codewords)).packed(),
            )

    def _keep_raw(self, chunk: Chunk, name: str) -> None:
        if self._get("rows", name)["arrived"] >= FEW_ROWS:
            self._put("raw", name, {})
            return

        def summarise(rows: Rows) -> Arrays:
            labels = rows.labels[rows.present[name]]
            return {"vectors": labels.T @ rows.vectors[name][rows.present[name]], "rows": labels.sum(axis=0)}

        raw = chunk.total(summarise)
        for key, earlier in self._get("raw", name).items():
            raw[key][: len(earlier)] += earlier
        self._put("raw", name, raw)

    def _class_sums(
        self, chunk: Chunk, name: str, features: Features, codewords: Codewords, forget: bool
    ) -> ClassSums | None:
        """The modality's sums with this round in them. None until it has had a labelled row."""
        self._keep_raw(chunk, name)
        kept = self._get("classes", name)
        sums = ClassSums.unpacked(kept).widened(len(chunk.class_rows)) if kept else None
        if chunk.class_rows.any():
            tallied = tally_round(chunk, name, features, codewords)
            # With several labels a row, a class's mean also moves when its company does, which is no reason to forget.
            forget = forget and not codewords.several_labels
            sums = ClassSums.first(tallied) if sums is None else sums.plus(tallied, forget)
        if sums is None or not sums.rows.any():
            return None
        self._put("classes", name, sums.packed())
        return sums

    def _looks(self, chunk: Chunk, name: str, features: Features, anchor: str, newest: Version) -> Floats:
        pairs = self._get("pairs", name)
        needed = self.settings.detail_bits > 0 or not self._get("classes", name)
        if name != anchor and anchor in chunk.widths and needed:
            target = self._get("looks", anchor)["directions"]
            tallied = tally_pairs(chunk, name, features, anchor, Features(newest[anchor].lift), target)
            pairs = {key: array + pairs.get(key, 0) for key, array in tallied.items()}
            self._put("pairs", name, pairs)
        if needed and pairs.get("rows", 0) >= FEWEST_PAIRS:
            return imitated_looks(pairs, features)
        return self._get("looks", name)["directions"].astype(np.float64)


def _outgrown(earlier: int, arriving: int) -> bool:
    return earlier < FEW_ROWS and arriving >= OUTGROWN * earlier


def _sample_size(chunk: Chunk) -> int:
    return max(FEW_ROWS * OUTGROWN, min(SAMPLE_ROWS, SAMPLE_VALUES // sum(chunk.widths.values())))


LEARNER = Codebook
