"""What the server and Spark may ask of a store beyond its public methods. It is internal, and may change."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hashdb.index.weights import Weights
from hashdb.query.request import Request
from hashdb.query.searcher import Searcher, query_weights
from hashdb.report import Report
from hashdb.settings import Train
from hashdb.storage import entries
from hashdb.storage.catalog import Catalog
from hashdb.storage.filters import Condition
from hashdb.storage.handle import Handle

if TYPE_CHECKING:
    from hashdb.write.pipeline import Prepare
    from hashdb.write.state import StoreState


class Backend:
    def __init__(self, handle: Handle) -> None:
        self.handle, self.searcher = handle, Searcher(handle)

    def catalog(self) -> Catalog:
        """The one that a search would go by, so the file is read only if it has changed."""
        return self.searcher.catalog()

    def where(self, conditions: Sequence[Condition]) -> str | None:
        columns = ["id", "round", *self.catalog().metadata] if conditions else []
        return " AND ".join(condition.sql(columns) for condition in conditions) or None

    def label_counts(self) -> list[tuple[str, int, str]]:
        with self.handle.reading() as (db, _):
            return entries.label_counts(db)

    def weights(self, request: Request) -> Weights:
        """For codes that are kept elsewhere. It reads the hash functions alone."""
        return query_weights(self.handle, request)

    def state(self) -> "StoreState":
        from hashdb.write.state import load

        return load(self.handle)

    def write(self, prepare: "Prepare", train: Train) -> Report:
        from hashdb.write.pipeline import write

        return write(self.handle, prepare, train)
