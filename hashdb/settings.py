"""A store's settings, and the defaults the CLI and the library share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Scalar = bool | int | float | str
Train = Literal["always", "never", "auto"]
#: Rows that are trained on "later" join the added rows, and wait for `train`.
TrainOrWait = Literal["always", "never", "auto", "later"]
DecimalMark = Literal[".", ","]
Missing = Literal["error", "skip"]
OnConflict = Literal["error", "skip", "replace"]
Rank = Literal["hamming", "soft", "cosine", "blend", "l2", "dot"]
#: The ranks that need nothing of an item but its code.
CodeRank = Literal["hamming", "soft"]

#: Each is the module of that name in `hashdb.hashing`, with `_` for `-`. The first is the default.
METHODS = ("codebook", "cph", "oh-els")
#: By method: the settings that came later than some stores, each with the value that keeps such a store as it was.
ADDED_LATER: dict[str, dict[str, Scalar]] = {"codebook": {"normalize": False, "detail_modality": ""}}
#: The papers' case, in which an unpinned store ranks by its codes: its first round has at least so many labelled rows,
#: at least this share of its items have a label, and they have at most so many classes.
PAPERS_ROWS, PAPERS_SHARE, PAPERS_CLASSES = 100, 0.5, 256
#: A modality that this share of the items lack is searched by the codes, so that they can be found.
MANY_LACK = 0.2

DEFAULT_K = 10
#: How many classes `classify` gives a query, and how many items `audit` and `suggest` give.
DEFAULT_CLASSES, DEFAULT_ITEMS = 3, 100
#: Within which `duplicates` pairs items, as 1 - cosine.
DEFAULT_RADIUS = 0.03
DEFAULT_ENCODING = "utf-8"
DEFAULT_TIMEOUT = 60.0
#: In place of a folder for work in progress, for rows that may not touch the disk. No file can be made in it.
NO_DISK = Path("/dev/null")


@dataclass(frozen=True)
class Settings:
    method: str
    bits: int
    #: The last `detail_bits` of a code describe looks, and the rest the class.
    detail_bits: int = 0
    seed: int = 0
    keep_features: bool = True
    #: The method's own settings, such as `alpha`, with every default filled in.
    own: Mapping[str, Scalar] = field(default_factory=dict)
    #: The one that the user has pinned, if any. It alone can change after the first round.
    rank: Rank | Literal[""] = ""

    def flat(self) -> dict[str, Scalar]:
        """Every setting by the name a user gives it."""
        return {name: value for name, value in vars(self).items() if name != "own"} | self.options()

    def options(self) -> dict[str, Scalar]:
        """`own`, and those that the store is too old to have."""
        later = ADDED_LATER.get(self.method, {})
        return dict(self.own) | {name: value for name, value in later.items() if name not in self.own}

    def inherited(self, asked: Mapping[str, object]) -> dict[str, object]:
        """For a new store: `asked`, and these settings less those whose default follows from one that it changes."""
        dropped = self.options().keys() - self.own.keys()
        if asked.get("method", self.method) != self.method:
            dropped |= {*self.own, "bits", "detail_bits"}
        elif str(asked.get("bits", self.bits)) != str(self.bits) and self.detail_bits:
            dropped.add("detail_bits")
        return {**{name: value for name, value in self.flat().items() if name not in dropped}, **asked}
