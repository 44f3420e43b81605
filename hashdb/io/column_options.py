"""The column options, which ingest, update, evaluate and Spark all take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hashdb.checks import by_modality, several


@dataclass(frozen=True)
class ColumnOptions:
    """What the user said about columns. A store remembers it for later chunks."""

    id_column: str | None = None
    label_column: str | None = None
    multi_hot: bool = False
    modalities: Mapping[str, str] = field(default_factory=dict)  # name -> column
    metadata: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        id_column: str | None,
        label_column: str | None,
        multi_hot: bool,
        modality: Mapping[str, str | Sequence[str]] | None,
        metadata: str | Sequence[str],
    ) -> "ColumnOptions":
        """From a caller's keywords."""
        # A frame's columns may be named by numbers, which become strings.
        id_column, label_column = (None if name is None else str(name) for name in (id_column, label_column))
        kept = [str(name) for name in several(metadata) if name is not None]
        if isinstance(modality, Mapping):  # several columns are one choice, as on the command line
            modality = {name: ",".join(map(str, several(columns))) for name, columns in modality.items()}
        return cls(id_column, label_column, bool(multi_hot), by_modality("modality", modality), kept)
