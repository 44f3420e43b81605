"""How long a modality's vectors usually are, and which are on another scale.

A function that does not normalise subtracts a fixed centre. Vectors much shorter than those it was fitted on then all
look alike, and much longer ones are in effect not centred. So they are refused.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError

#: Another scale is this many times longer or shorter than the usual lengths: their own spread to this power, but within
#: these bounds. Less would refuse real outliers. A whole batch is held to the lower bound.
SPREAD_POWER, FAR, FARTHEST = 4, 3, 10
#: A narrower vector's length is too large a part of what it says to be normalised, or to be held against it.
NARROWEST = 8
#: A lone row has to be this many times too long: only then does it drag a mean.
OUTLYING = 100
#: The usual lengths leave out this share of the rows at each end.
UNUSUAL = 0.1
#: Lengths are counted in this many steps for each doubling.
STEPS = 8
#: Fewer rows say too little of what is usual.
FEWEST_ROWS = 8


class Lengths(NamedTuple):
    shortest: float
    #: Infinite in an older store that keeps no features, where only their mean is known.
    longest: float

    @property
    def bounds(self) -> tuple[float, float]:
        """Outside which a lone vector is on another scale. The stored macros have the same rule."""
        slack = min(max(min(self.longest / self.shortest, FARTHEST) ** SPREAD_POWER, FAR), FARTHEST)
        return self.shortest / slack, self.longest * slack

    def refuse_others(self, modality: str, lengths: NDArray[np.float64], what: str) -> None:
        """`lengths` may be a fair sample. A zero vector has no scale."""
        lengths, (least, most) = lengths[lengths > 0], self.bounds
        far = lengths[(lengths < least) | (lengths > most)]
        if len(lengths) >= FEWEST_ROWS and not self.shortest / FAR <= np.median(lengths) <= self.longest * FAR:
            far = np.median(lengths, keepdims=True)
        if len(far):
            raise InputError(
                f"{what} is on another scale: about {far[0]:.3g} long, where stored {modality} vectors are {self}. "
                "Their codes cannot be compared. Scale it as they were, or rebuild the store to take any scale."
            )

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
        flat = int((suspects == suspects[:, :1]).all(axis=1).sum()) if vectors.shape[1] >= NARROWEST else 0
        other = int(lengths.argmax() if lengths[0] < lengths.max() else (vectors != vectors[0]).any(axis=1).argmax())
        return cls(len(vectors), Counter(steps.tolist()), flat, {vectors[0].tobytes(), vectors[other].tobytes()})

    def plus(self, other: "Scale") -> "Scale":
        examples = set(sorted(self.examples | other.examples)[:2])
        return Scale(self.rows + other.rows, self.steps + other.steps, self.flat + other.flat, examples)

    @property
    def usual(self) -> Lengths | None:
        enough = self.steps and self.rows >= FEWEST_ROWS
        return Lengths(self._quantile(UNUSUAL), self._quantile(1 - UNUSUAL)) if enough else None

    def constant_warning(self, modality: str) -> str | None:
        if len(self.examples) == 1 and self.rows >= FEWEST_ROWS:
            problem = f"all {self.rows:,} rows have the same {modality} vector"
        elif self.flat:
            rows = "1 row" if self.flat == 1 else f"{self.flat:,} rows"
            problem = f"in {rows}, the {modality} vector is constant, with one value in every place"
        else:
            return None
        return f"Warning: {problem}. Such rows cannot be told apart. Check how the vectors were made."

    def typical(self) -> NDArray[np.float64]:
        """The lengths of some of the rows, without the most unusual."""
        shares = np.linspace(UNUSUAL, 1 - UNUSUAL, min(self.steps.total(), FEWEST_ROWS))
        return np.array([*map(self._quantile, shares)])

    def refuse_outliers(self, modality: str, what: str) -> None:
        """For rows that are about to fix a function's centre."""
        if (usual := self.usual) and (longest := self._quantile(1)) > OUTLYING * usual.longest:
            raise InputError(
                f"{what} has one {modality} vector {longest:.3g} long, where the others are {usual}. It would drag the "
                "centre of all codes. Correct it, or leave it out."
            )

    def _quantile(self, share: float) -> float:
        steps, rows = np.array(sorted(self.steps.items())).T
        return float(2 ** (np.quantile(steps, share, weights=rows, method="inverted_cdf") / STEPS))
