"""The default learner: class bits from a codeword for each class, then detail bits from ITQ (`docs/methods.md`)."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hashdb.bits import Bits
from hashdb.errors import InputError
from hashdb.hash_function import FeatureMap, Floats, HashFunction, Layer, Version
from hashdb.hashing.base import Learner, accumulated, check_ranges
from hashdb.hashing.codebook.class_bits import MANY_CLASSES, ClassSums, ManyClasses, PooledSums, tally, thinned_total
from hashdb.hashing.codebook.codewords import Codewords, Landmarks, RowCoder, extended, renewed_landmarks
from hashdb.hashing.codebook.detail_bits import PairSums, bit_shares, own_projection, projected, tally_pairs
from hashdb.hashing.codebook.hidden_units import Features, centred_on, hidden_units
from hashdb.hashing.likelihood import signs
from hashdb.hashing.linear import nearest_orthonormal
from hashdb.hashing.rows import Arrays, Chunk, Rows

#: A feature map and its ITQ are fitted on at most this many rows and numbers. More fit better, in more time and memory.
SAMPLE_ROWS, SAMPLE_VALUES = 8192, 2**24
#: A feature map fitted on fewer rows is refitted once a round brings this many times as many. Refitting more readily
#: gives later items better codes, and leaves more stored ones under an old map.
FEW_ROWS, OUTGROWN = 256, 3
#: A store is multi-label from this many labels a labelled row. Its classes then neither fade nor are balanced.
SEVERAL_LABELS = 1.25
MOST_RIVALS = 1024  # the largest classes that an item is kept within reach of: each costs time for every row
#: Fewer cannot tell a class's items apart, so no primary modality gets fewer, and no item is moved toward its query.
FEWEST_DETAIL_BITS = 32
#: Purposes of random numbers.
HADAMARD, WORDS, DETAIL, UNITS, THRESHOLDS = range(5)


@dataclass(frozen=True)
class CodebookOptions:
    #: The regression's penalty, in rows' worth of the features' variance. More suits noisy labels.
    ridge: float = 0.5
    #: Let a class's old rows fade once its new ones look different.
    forget: bool = True
    #: Scale vectors to length one before all else, so that no row's or query's scale can do harm.
    normalize: bool = True
    #: The one modality that the detail bits describe. By default the first round's modalities share them.
    detail_modality: str = ""

    def __post_init__(self) -> None:
        check_ranges(self, ridge=(0, 1_000_000))


@dataclass
class RowCounts:
    fitted: int  # the rows that the modality's feature map was fitted on
    arrived: int
    primary: bool  # whether some of the detail bits describe this modality
    place: int = 0  # among the primaries, once one of them has had another name


@dataclass(frozen=True)
class RawSums:
    """Each class's vectors, summed, for as long as the feature map may still be replaced."""

    vectors: Floats  # (classes, width)
    rows: Floats  # (classes,)


@dataclass
class CodebookState:
    """Each dict is by modality."""

    codewords: NDArray[np.int8] | None  # (classes, class bits)
    several_labels: bool
    labels: int  # how many have arrived
    landmarks: Landmarks | None
    rows: dict[str, RowCounts]
    detail_projection: dict[str, Floats]  # each modality's own ITQ, (bits, width)
    pairs: dict[str, PairSums]  # for imitating each primary modality's ITQ, by `_pair`
    classes: dict[str, ClassSums]  # packed
    raw: dict[str, RawSums]
    pooled: dict[str, PooledSums]  # in place of `classes`, past `MANY_CLASSES`


class Codebook(Learner):
    Options, State = CodebookOptions, CodebookState
    options: CodebookOptions
    state: CodebookState
    default_bits = 128
    has_detail_bits = forgets = True
    added_rows_read = ("codewords", "several_labels", "landmarks.", "rows.")

    def partial_fit(self, chunk: Chunk, train: bool) -> Version:
        codewords = self._fit_codewords(chunk, train)
        primaries = self._primaries() or self._choose_primaries(chunk)
        names = sorted(chunk.widths, key=lambda name: (name not in primaries, name))
        fitted: dict[str, FeatureMap] = {}
        for name in names:
            if train or name not in self.functions:
                fitted[name] = self._fit_feature_map(chunk, name, name in primaries, codewords)
            else:
                self._count(name, chunk.size)
        feature_maps = {name: function.feature_map for name, function in self.functions.items()} | fitted
        refreshed = self._forget(chunk, feature_maps, codewords) if train else []
        version = {name: self._fit_function(chunk, name, feature_maps, codewords) for name in fitted}
        if (new := len(chunk.class_rows) - chunk.known) and codewords.words.size and len(version) < len(names):
            self.notes.append(
                f"{new} new {'class has its codeword' if new == 1 else 'classes have their codewords'}, "
                "but queries cannot find a class until a round has trained on rows of it."
            )
        functions = self.functions | version
        rivals = self._rivals(chunk, codewords) if len(version) == len(names) else codewords.words[:0]
        self._coder = self._row_coder({name: functions[name] for name in names}, codewords, rivals)
        nothing = replace(chunk, widths={}, class_rows=0 * chunk.class_rows)
        others = (name for name in refreshed if name not in version)
        return version | {name: self._fit_function(nothing, name, feature_maps, codewords) for name in others}

    def refit(self, chunk: Chunk, name: str) -> HashFunction:
        """The class bits are learned from the labels, as ever. The rest imitate the bits that are stored."""
        self.rename(name, None)
        codewords = self._codewords(len(chunk.class_rows))
        self.state.codewords = codewords.words.astype(np.int8)
        feature_map = self._fit_feature_map(chunk, name, False, codewords)
        sums = PairSums(**tally_pairs(chunk, name, Features(feature_map), name, Rows.signed_codes))
        for place, bits in enumerate(bit_shares(self._primaries(), self.settings).values()):
            self.state.pairs[_pair(name, place)] = replace(sums, cross=sums.cross[:, bits].copy())
        return self._fit_function(chunk, name, {name: feature_map}, codewords)

    def rename(self, old: str, new: str | None) -> None:
        """A primary keeps its share of the stored bits, even once it is gone: the other modalities imitate those."""
        for place, name in enumerate(self._primaries()):
            self.state.rows[name].place = place
        if new is None and (own := self.state.rows[old]).primary:
            self.state.rows[f"\n{own.place}"] = own
        super().rename(old, new)

    def ready_to_add(self, classes: int) -> None:
        codewords = self._codewords(classes)
        self._coder = self._row_coder(self.functions, codewords, codewords.words[:0])

    def encode(self, rows: Rows) -> Bits:
        return self._coder(rows)

    def __getstate__(self) -> dict[str, Any]:
        """A pickled `encode` travels without the sums."""
        return {"_coder": self._coder}

    @cached_property
    def _prototypes(self) -> dict[str, Floats]:
        """Those that go with the pooled sums. Between rounds they are kept in the newest function."""
        return {name: function.scores.weights for name, function in self.functions.items() if function.scores}

    def _primaries(self) -> list[str]:
        """The modalities that the detail bits describe. There are none before the first round."""
        rows = self.state.rows
        return sorted(
            (name for name in rows if rows[name].primary), key=lambda name: (rows[name].place, _pictures_first(name))
        )

    def _choose_primaries(self, chunk: Chunk) -> list[str]:
        if not (asked := self.options.detail_modality):
            return sorted(chunk.widths, key=_pictures_first)[: max(1, self.settings.detail_bits // FEWEST_DETAIL_BITS)]
        if asked not in chunk.widths:
            raise InputError(f"detail_modality is {asked!r}, but the first round has only {', '.join(chunk.widths)}.")
        return [asked]

    def _row_coder(self, functions: Version, codewords: Codewords, rivals: Floats) -> RowCoder:
        shares = bit_shares(self._primaries(), self.settings)
        names = [name for name in shares if name in functions] + sorted(functions.keys() - shares.keys())
        return RowCoder(self.settings.bits, {name: functions[name] for name in names}, shares, codewords, rivals)

    def _words(self, classes: int) -> Floats:
        """Classes that came with added rows have none saved yet. Each follows from its number and those before."""
        saved, bits = self.state.codewords, len(self.class_bits(self.settings))
        words: Floats = (np.zeros((0, bits)) if saved is None else saved).astype(np.float32)
        for number in range(len(words), classes):
            words = extended(words, number + 1, self.random(HADAMARD), self.random(WORDS, 0, number))
        return words

    def _codewords(self, classes: int) -> Codewords:
        state, codewords = self.state, Codewords(self._words(classes), self.state.several_labels)
        if state.several_labels and state.landmarks:
            return replace(codewords, set_codes=state.landmarks.coder(codewords))
        return codewords

    def _forget(self, chunk: Chunk, maps: dict[str, FeatureMap], codewords: Codewords) -> list[str]:
        """Takes what has left the store out of the sums, and gives the modalities whose functions must follow."""
        state, names = self.state, [name for name, own in maps.items() if own.hidden]
        if chunk.kept is not None:
            for sums in (state.classes, state.pooled, state.raw):
                sums.clear()
            for name in names:
                if chunk.kept.size and name in chunk.kept.widths:  # it lacks a modality that this round brings
                    self._add_sums(chunk.kept, name, Features(maps[name]), codewords)
        elif emptied := list(chunk.emptied):
            for name, kept in state.classes.items():
                state.classes[name] = (
                    kept.unpacked(len(chunk.class_rows)).without(emptied, codewords.several_labels).packed()
                )
            for name, pooled in state.pooled.items():
                left = ~np.isin(np.arange(len(pooled.rows)), emptied)
                state.pooled[name] = replace(pooled, rows=pooled.rows * left, lengths=pooled.lengths * left)
        return names if chunk.kept is not None or chunk.emptied else []

    def _fit_codewords(self, chunk: Chunk, train: bool) -> Codewords:
        state, bits, arriving = self.state, len(self.class_bits(self.settings)), int(chunk.class_rows.sum())
        words = self._words(chunk.known)
        if bits and arriving and (not state.labels or (train and _outgrown(state.labels, arriving))):
            sample = chunk.sample(_sample_size(chunk), lambda rows: rows.labelled)
            state.several_labels = sample.labels.nnz >= SEVERAL_LABELS * len(sample)
            if not len(words) and self.functions:
                words = self._words_for_late_labels(sample, bits)
        words = extended(words, len(chunk.class_rows), self.random(HADAMARD), self.random(WORDS, chunk.round))
        state.codewords = words.astype(np.int8)
        state.labels += arriving
        # A round that does not train keeps the landmarks, and so gives each label set the code it last had.
        if state.several_labels and arriving and (train or not state.landmarks):
            state.landmarks = renewed_landmarks(state.landmarks, chunk, words)
        return self._codewords(len(words))

    def _words_for_late_labels(self, sample: Rows, bits: int) -> Floats:
        """Items stored before any label have ITQ for class bits. Codewords near those keep them within reach."""
        self.notes.append(
            "These are the store's first labels. The items already stored were coded by looks alone, "
            "and would be found more often after a rebuild."
        )
        means = np.zeros((sample.labels.shape[1], bits))
        for name in sorted(sample.present.keys() & self.functions.keys()):
            rows = sample.take(sample.present[name])
            means += rows.labels.T @ (2.0 * self.functions[name].encode(rows.vectors[name])[:, :bits] - 1)
        # Words far from each other, each as near its class's mean code as that allows.
        return signs(nearest_orthonormal(means)) if len(means) <= bits and means.any() else means[:0]

    def _rivals(self, chunk: Chunk, codewords: Codewords) -> Floats:
        """The codes whose items may crowd an item with other labels out of its own results.

        Nothing helps if the detail bits are too few to tell items apart.
        """
        bits = codewords.words.shape[1]
        if not bits or self.settings.detail_bits < max(FEWEST_DETAIL_BITS, bits / 2):
            return codewords.words[:0]
        if codewords.set_codes is not None:
            return codewords.set_codes.anchors.codes.astype(np.float32)
        return codewords.words[np.argsort(-chunk.class_rows, kind="stable")[:MOST_RIVALS]]

    def _fit_function(self, chunk: Chunk, name: str, maps: dict[str, FeatureMap], words: Codewords) -> HashFunction:
        """ITQ for every bit, and once the modality has had labelled rows, a regression for the class bits."""
        features = Features(feature_map := maps[name])
        weights = self._fit_detail_projection(chunk, name, features, maps)
        weights = np.pad(weights, ((0, 0), (0, feature_map.size - weights.shape[1])))
        function = HashFunction(feature_map, Layer(weights, np.zeros(len(weights))))
        if feature_map.hidden is None or (sums := self._add_sums(chunk, name, features, words)) is None:
            return function
        return sums.with_class_bits(function, words, self.options.ridge, self.random(THRESHOLDS, chunk.round))

    def _fit_feature_map(self, chunk: Chunk, name: str, primary: bool, codewords: Codewords) -> FeatureMap:
        """The one that the modality has, unless that is outgrown or lacks the units that labels now need."""
        feature_map = self.functions[name].feature_map if name in self.functions else None
        earlier = self.state.rows[name].arrived if feature_map else 0
        sample = cache(lambda: chunk.sample(_sample_size(chunk), lambda rows: rows.present[name]).vectors[name])
        outgrown = _outgrown(earlier, chunk.size) and _outgrown(earlier, len(sample()))
        if feature_map is None or (outgrown and not chunk.stored):
            feature_map = self._start(name, primary, sample(), earlier)
        else:
            feature_map = replace(feature_map, hidden=None) if outgrown else feature_map  # stored bits need the rest
            self._count(name, chunk.size)
        if feature_map.hidden is None and codewords.words.size:
            hidden = hidden_units(feature_map(sample()).astype(np.float32), self.random(UNITS))
            feature_map = replace(feature_map, hidden=hidden)
            self._restart_class_sums(name, Features(feature_map), codewords)
        return feature_map

    def _start(self, name: str, primary: bool, sample: Floats, earlier: int) -> FeatureMap:
        """Fix the modality's centre and ITQ, in its first round or in place of those from a few `earlier` rows."""
        state, feature_map = self.state, centred_on(sample, self.options.normalize)
        centred, before = feature_map(sample).astype(np.float32), state.detail_projection.get(name)
        state.detail_projection[name] = own_projection(centred, self.settings, self.random(DETAIL), before)
        state.rows[name] = RowCounts(
            len(sample), earlier + len(sample), primary, state.rows[name].place if earlier else 0
        )
        for place, target in enumerate(self._primaries()):
            for stale in self.functions if name == target else [name]:
                state.pairs.pop(_pair(stale, place), None)
        if earlier:
            self.notes.append(
                f"The {name} function was fitted afresh, since the first rounds had only {earlier} rows. "
                "Those items keep coarser codes until a rebuild."
            )
        return feature_map

    def _count(self, name: str, arriving: int) -> None:
        """Warn at each tenfold growth of a store whose feature map is fixed for good on a few rows."""
        rows = self.state.rows[name]
        earlier, rows.arrived = rows.arrived, rows.arrived + arriving
        if rows.fitted < FEW_ROWS and any(earlier < FEW_ROWS * 4 * 10**step <= rows.arrived for step in range(7)):
            self.notes.append(
                f"The {name} function was fitted on only {rows.fitted} rows, and about {rows.arrived:,} have "
                "arrived. A rebuild would give better codes."
            )

    def _fit_detail_projection(self, chunk: Chunk, name: str, own: Features, maps: dict[str, FeatureMap]) -> Floats:
        """(bits, width): the modality's own ITQ, or for a primary's bits an imitation, once they share enough rows."""
        state, parts = self.state, []
        needed = self.settings.detail_bits > 0 or not (name in state.classes or name in state.pooled)
        for place, (primary, bits) in enumerate(bit_shares(self._primaries(), self.settings).items()):
            pair = _pair(name, place)
            if needed and name != primary and primary in chunk.widths:
                targets = partial(projected, primary, Features(maps[primary]), state.detail_projection[primary][bits])
                tallied = tally_pairs(chunk, name, own, primary, targets)
                state.pairs[pair] = accumulated(PairSums, state.pairs.get(pair), tallied)
            imitation = state.pairs[pair].imitation(own) if needed and pair in state.pairs else None
            parts.append(state.detail_projection[name][bits] if imitation is None else imitation)
        return np.vstack(parts)

    def _add_sums(
        self, chunk: Chunk, name: str, features: Features, words: Codewords
    ) -> ClassSums | ManyClasses | None:
        """The modality's sums with this chunk in them. None while it has no labelled row."""
        if name in chunk.widths:
            self._add_raw_sums(chunk, name)
        add = self._add_pooled_sums if len(chunk.class_rows) > MANY_CLASSES else self._add_class_sums
        return add(chunk, name, features, words)

    def _add_pooled_sums(self, chunk: Chunk, name: str, features: Features, codewords: Codewords) -> ManyClasses | None:
        if kept := self.state.classes.pop(name, None):
            many = ManyClasses.pooled(kept.unpacked(len(kept.totals)), features, codewords)
        elif name in self.state.pooled and (prototypes := self._prototypes.get(name)) is not None:
            many = ManyClasses(self.state.pooled[name], prototypes)
        else:
            many = ManyClasses.empty(features, codewords.words.shape[1])
        if not (many := many.plus(chunk, name, features, codewords)).sums.rows.any():
            return None
        self.state.pooled[name], self._prototypes[name] = many.sums, many.prototypes
        return many

    def _add_class_sums(self, chunk: Chunk, name: str, features: Features, codewords: Codewords) -> ClassSums | None:
        kept = self.state.classes.get(name)
        sums = kept.unpacked(len(chunk.class_rows)) if kept else None
        if chunk.class_rows.any():
            tallied = thinned_total(chunk, name, partial(tally, features, codewords))
            # With several labels a row, a class's mean also moves when its company does, which is no reason to forget.
            forget = self.options.forget and not (codewords.several_labels or chunk.relabelled)
            sums = ClassSums.first(tallied) if sums is None else sums.plus(tallied, forget)
        if sums is None or not sums.rows.any():
            return None
        self.state.classes[name] = sums.packed()
        return sums

    def _add_raw_sums(self, chunk: Chunk, name: str) -> None:
        def summarise(rows: Rows) -> Arrays:
            labels = rows.labels[rows.present[name]]
            return {"vectors": labels.T @ rows.vectors[name][rows.present[name]], "rows": labels.sum(axis=0)}

        earlier = self.state.raw.pop(name, None)
        if self.state.rows[name].arrived < FEW_ROWS:
            raw = self.state.raw[name] = RawSums(**chunk.total(summarise))
            if earlier:
                raw.vectors[: len(earlier.rows)] += earlier.vectors
                raw.rows[: len(earlier.rows)] += earlier.rows

    def _restart_class_sums(self, name: str, features: Features, codewords: Codewords) -> None:
        """Sums under an old feature map mean nothing under a new one, so each class starts from its mean vector."""
        self.state.classes.pop(name, None)
        self.state.pooled.pop(name, None)
        if (raw := self.state.raw.get(name)) and raw.rows.any():
            present = np.flatnonzero(raw.rows)
            labels = sparse.eye_array(len(raw.rows), len(codewords.words), format="csr")[present]
            sums = tally(features, codewords, raw.vectors[present] / raw.rows[present, None], labels, raw.rows[present])
            self.state.classes[name] = ClassSums.first(sums).packed()


def _pictures_first(name: str) -> tuple[bool, str]:
    return name != "image", name


def _pair(name: str, place: int) -> str:
    """The key of a modality's sums with the primary at this place."""
    return name + "\t" * place


def _outgrown(earlier: int, arriving: int) -> bool:
    return earlier < FEW_ROWS and arriving >= OUTGROWN * earlier


def _sample_size(chunk: Chunk) -> int:
    return max(FEW_ROWS * OUTGROWN, min(SAMPLE_ROWS, SAMPLE_VALUES // sum(chunk.widths.values())))
