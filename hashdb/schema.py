"""What an item is made of (an id, labels, and a vector for one or more modalities), and a store's catalog."""

import re
import unicodedata
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

from hashdb.errors import InputError, Option
from hashdb.settings import Rank, Settings

INT64 = range(-(2**63), 2**63)

#: In a batch of changes: the columns that each row does not mention, and so leaves as they are.
ABSENT = "hashdb_absent"

Content = Literal["pictures", "text"]

DEFAULT_ENCODERS: dict[Content, str] = {
    "pictures": "facebook/dinov2-small",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
}

_PICTURES = ".avif .bmp .gif .heic .heif .hif .jfif .jpeg .jpg .png .ppm .pgm .tif .tiff .webp"
PICTURE_SUFFIXES = tuple(_PICTURES.split())

#: How new modalities are encoded. A fix that changes vectors makes a new recipe, and stored ones keep theirs.
#: 2 added prompts, full padding for words beside pictures, other poolings than token 0, and deep pictures' scales.
#: 3 added e5's prompts, and lower case for SigLIP 2. Each has the number of the release that brought it.
RECIPE = 3
#: Starts the name of an encoder that is the user's own function or object.
OWN = "python:"

_WHOLE = re.compile(r"(-?\d+)\.0+")


class Encoder(NamedTuple):
    """The model that makes a modality's vectors, where the user gives pictures or words."""

    content: Content
    name: str  # on the Hugging Face Hub, or a folder
    revision: str
    recipe: int = 1
    #: It puts words in the space of its pictures.
    takes_words: bool = False
    #: In place of the model's own prompts.
    query_prefix: str | None = None
    document_prefix: str | None = None

    def takes(self, content: Content) -> bool:
        """As a query."""
        return content == self.content or self.takes_words


class Words(str):
    """A query that is never taken for a path, even by a modality that takes no words."""


class Modality(NamedTuple):
    width: int
    encoder: Encoder | None = None
    #: The metadata column that has the words, or the pictures' paths, that its vectors were made from.
    column: str | None = None
    #: The encoder was named for ready-made vectors, has made none, and could not be checked against them.
    unchecked: bool = False
    #: The round that moved it to its present model, or 0. Versions before that are of other vectors.
    model_round: int = 0

    @property
    def has_pictures(self) -> bool:
        return self.encoder is not None and self.encoder.content == "pictures"


def as_integer(text: str) -> int | None:
    """The id that is written exactly so, if it is an integer: "7" is, and "007" is not."""
    try:
        return int(text) if str(int(text)) == text and int(text) in INT64 else None
    except ValueError:
        return None


def as_stored(value: object, id_type: str) -> int | str | None:
    """An id that a user typed or passed, in the store's type. None if no item could have it."""
    return str(value) if id_type == "VARCHAR" else as_integer(str(value))


def normalize_label(value: object) -> str | None:
    """3, 3.0 and "3" are one label, and so are "cat" and "cat ". None, NaN and blank are no label."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = unicodedata.normalize("NFC", str(value)).strip()
    if value is None or text in ("", "nan", "NaN"):
        return None
    if text.lower() in ("true", "false"):  # a boolean, as each format spells it
        return text.lower()
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


class RoundRecord(NamedTuple):
    """A row of `hashdb_round_log`."""

    round: int
    ingested_at: datetime
    source: str
    first_arrival: int
    rows: int
    new_classes: int
    trained: bool
    train_seconds: float
    score: float | None
    codes_checksum: str
    version_checksum: str
    #: Its rows were added, and are yet to be trained on.
    waiting: bool = False
    erased: int = 0

    @property
    def end(self) -> int:
        """The arrival after this round's last."""
        return self.first_arrival + self.rows


class Calibration(NamedTuple):
    """What a modality's held-out labelled items say of the class model. `kernel/cosine.h` has the same fields."""

    #: The default. 0 where labels do not help a search.
    label_weight: float
    #: A class's logit is its score, the root of that, and 1, by these three weights.
    on_score: float
    on_root: float
    offset: float
    #: If so, each class has its own chance. Otherwise a vector's chances add up to one, over this many classes.
    several_labels: bool
    classes: int

    @classmethod
    def usual(cls, several_labels: bool, classes: int) -> "Calibration":
        """With too few labels to say. By the root, a class with a little support stands far above one with none."""
        return cls(0.0, *((2.0, 5.0, -4.5) if several_labels else (0.5, 9.0, 0.0)), several_labels, classes)


class Counts(NamedTuple):
    """What each commit records."""

    #: Given to the next row that comes without an id.
    next_id: int = 0
    #: The live items that have a label, and all those that have ever been deleted, relabelled or changed.
    labelled: int = 0
    departed: int = 0
    #: What `departed` was when the learner last started again from the live items.
    forgotten: int = 0


class Commit(NamedTuple):
    """The count alone does not name a state of the store: a restored backup can reach it again by other changes."""

    change: int
    #: Random.
    token: str


@dataclass(frozen=True)
class Catalog:
    #: That of the file. An older one is read through a copy in the current format.
    format: int
    commit: Commit
    settings: Settings
    #: The fields of the `ColumnOptions` that later chunks inherit.
    column_options: dict[str, Any]
    counts: Counts
    modalities: dict[str, Modality]
    last: RoundRecord
    id_type: str
    metadata: dict[str, str]  # column -> SQL type
    #: Added rows that are yet to be trained on, counting any that have been deleted.
    waiting: int = 0
    #: The last round that gave an item other labels.
    relabelled_in: int = 0
    #: By modality, the fields of `scale.Lengths`, unless its first round had only zeros.
    lengths: dict[str, list[float]] = field(default_factory=dict)
    #: Whether it is still the papers' case, in which the codes rank best.
    ranks_by_codes: bool = True
    #: By modality, once it has had enough labels.
    calibrations: dict[str, Calibration] = field(default_factory=dict)
    #: The last commit that changed columns or renamed a label without writing the rows again.
    altered_at: int = 0
    #: The keywords of the last `sync` of a file or a query.
    source: dict[str, Any] | None = None
    #: False once the user's own SQL has changed the items' columns.
    views_fit: bool = True

    @property
    def rank(self) -> Rank:
        return self.settings.rank or ("hamming" if self.ranks_by_codes else "blend")

    def modality(self, name: str) -> Modality:
        if name not in self.modalities:
            raise InputError(f"This store has no modality {name!r}. It has {', '.join(self.modalities)}.")
        return self.modalities[name]

    def require_features(self, purpose: str, *cure: str | Option) -> None:
        if not self.settings.keep_features:
            problem = " needs kept features, and this store was made with "
            raise InputError(purpose, problem, Option("keep_features", False), ".", *cure)
