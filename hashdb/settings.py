"""What a store's first round fixes for good, and the defaults the CLI and the library share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Scalar = bool | int | float | str
Train = Literal["always", "never", "auto"]
OnConflict = Literal["error", "skip", "replace"]
Rank = Literal["hamming", "soft", "cosine", "blend"]
#: The ranks that need nothing of an item but its code.
CodeRank = Literal["hamming", "soft"]

#: Each is the module of that name in `hashdb.hashing`, with `_` for `-`. The first is the default.
METHODS = ("codebook", "cph", "oh-els")
DEFAULT_K = 10
DEFAULT_TIMEOUT = 60.0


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

    def flat(self) -> dict[str, Scalar]:
        """Every setting by the name a user gives it."""
        return {name: value for name, value in vars(self).items() if name != "own"} | dict(self.own)
