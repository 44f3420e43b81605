"""How long a modality's vectors usually are, and what to tell a user whose vectors are not.

A function that does not normalise subtracts a fixed centre. Vectors much shorter than those it was fitted on then all
look alike, and much longer ones are in effect not centred.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: This many times longer or shorter than the usual lengths is another scale. Less would warn of ordinary rows.
FAR = 3
#: A lone row has to be this many times too long: only then does it drag a mean.
OUTLYING = 100
#: The usual lengths leave out this share of the rows at each end.
UNUSUAL = 0.1
#: Lengths are counted in this many steps for each doubling.
STEPS = 8
#: In fewer rows, or fewer values of a vector, being all alike may be chance.
FEWEST_ALIKE = 8


class Lengths(NamedTuple):
    shortest: float
    #: Infinite in an older store that keeps no features, where only their mean is known.
    longest: float

    def is_far(self, length: float) -> bool:
        return length * FAR < self.shortest or length > self.longest * FAR

    def __str__(self) -> str:
        return f"{self.shortest:.3g} " + ("or more" if math.isinf(self.longest) else f"to {self.longest:.3g}")


def lengths_of(vectors: NDArray[np.float32]) -> NDArray[np.float64]:
    """In float64, because the square of a float32 can overflow."""
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64)))


@dataclass
class Scale:
    """Of one modality's vectors in a chunk. Those of batches add up in any order."""

    rows: int = 0
    #: Rows by `STEPS` times the log2 of their length. Zero vectors are left out.
    steps: Counter[int] = field(default_factory=Counter)
    #: Rows with one value in every place, as a filler for missing data has.
    flat: int = 0
    #: At most two of the different vectors.
    examples: set[bytes] = field(default_factory=set)

    @classmethod
    def of(cls, vectors: NDArray[np.float32]) -> "Scale":
        lengths = lengths_of(vectors)
        steps = np.rint(STEPS * np.log2(lengths[lengths > 0])).astype(int)
        suspects = vectors[vectors[:, 0] == vectors[:, -1]]
        flat = int((suspects == suspects[:, :1]).all(axis=1).sum()) if vectors.shape[1] >= FEWEST_ALIKE else 0
        other = int(lengths.argmax() if lengths[0] < lengths.max() else (vectors != vectors[0]).any(axis=1).argmax())
        return cls(len(vectors), Counter(steps.tolist()), flat, {vectors[0].tobytes(), vectors[other].tobytes()})

    def plus(self, other: "Scale") -> "Scale":
        examples = set(sorted(self.examples | other.examples)[:2])
        return Scale(self.rows + other.rows, self.steps + other.steps, self.flat + other.flat, examples)

    @property
    def usual(self) -> Lengths | None:
        return Lengths(self._quantile(UNUSUAL), self._quantile(1 - UNUSUAL)) if self.steps else None

    def constant_warning(self, modality: str) -> str | None:
        if len(self.examples) == 1 and self.rows >= FEWEST_ALIKE:
            problem = f"all {self.rows:,} rows have the same {modality} vector"
        elif self.flat:
            problem = f"in {_rows(self.flat)}, the {modality} vector is constant, with one value in every place"
        else:
            return None
        return f"Warning: {problem}. Such rows cannot be told apart. Check how the vectors were made."

    def length_warning(self, modality: str, stored: Lengths | None) -> str | None:
        """For a function that does not normalise. Without `stored` lengths, these rows are about to fix its centre."""
        if (usual := stored or self.usual) is None:
            return None
        far = sum(rows for step, rows in self.steps.items() if usual.is_far(2 ** (step / STEPS)))
        if stored and far > UNUSUAL * 2 * self.rows:
            length = self._quantile(0.5)
            found = f" (about {length:.3g} long)" if usual.is_far(length) else ""
            return (
                f"Warning: in {_rows(far)}, the {modality} vector{found} is far from the store's scale, where lengths "
                f"are {usual}. Their codes will be poor. Scale them as the stored ones were."
            )
        if huge := sum(rows for step, rows in self.steps.items() if 2 ** (step / STEPS) > usual.longest * OUTLYING):
            cure = "Check them" if stored else "That drags the centre of all codes. Delete them, and rebuild"
            return (
                f"Warning: in {_rows(huge)}, the {modality} vector is far from the scale of the rest: up to "
                f"{self._quantile(1):.3g} long, against {usual}. {cure}."
            )
        return None

    def _quantile(self, share: float) -> float:
        steps, rows = np.array(sorted(self.steps.items())).T
        return float(2 ** (np.quantile(steps, share, weights=rows, method="inverted_cdf") / STEPS))


def query_warning(modality: str, queries: NDArray[np.float32], stored: Lengths) -> str | None:
    if not (far := [length for length in lengths_of(queries).tolist() if stored.is_far(length)]):
        return None
    which = "the query is" if len(queries) == 1 else f"{len(far):,} of the {len(queries):,} queries are"
    return (
        f"Warning: {which} far from the store's scale: {far[0]:.3g} long, where its {modality} vectors are {stored}. "
        "The results will be poor. Scale queries as the stored vectors were."
    )


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
