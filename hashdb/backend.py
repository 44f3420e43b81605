"""What the server and Spark may ask of a store beyond its public methods. It is internal, and may change."""

from functools import cached_property
from typing import TYPE_CHECKING

from hashdb.index.weights import Weights
from hashdb.report import Report
from hashdb.search.encoding import query_vectors
from hashdb.search.indexer import Indexer
from hashdb.search.request import Request
from hashdb.search.scale_check import warn_of_scale
from hashdb.search.searcher import Searcher
from hashdb.search.snapshot import Versions
from hashdb.settings import TrainOrWait
from hashdb.storage import browsing, changes
from hashdb.storage.catalog import Catalog
from hashdb.storage.database import Database

if TYPE_CHECKING:
    from hashdb.labels import Questions
    from hashdb.write.add import Adder
    from hashdb.write.pipeline import Prepare, Writer
    from hashdb.write.state import StoreState


class Backend:
    def __init__(self, database: Database) -> None:
        self.database, self.indexer = database, Indexer(database)
        self.searcher = Searcher(database, self.indexer)
        database.around_commit = self.indexer.around_commit

    def catalog(self, wait: bool = True) -> Catalog:
        """The one that a search would go by, so the file is read only if it has changed."""
        return self.searcher.catalog(wait)

    def label_counts(self, as_of: int | None) -> list[tuple[str, int, str]]:
        with self.database.reading() as (db, stored):
            return browsing.label_counts(db, stored, as_of)

    def weights(self, request: Request) -> Weights:
        """For codes that are kept elsewhere. It reads the hash functions alone."""
        with self.database.reading() as (db, stored):
            stored.modality(name := str(request.modality))
            functions = Versions(changes.versions(db)).functions(db, name, request.last_k, None)
        vectors = query_vectors(request.vectors, name, stored, self.database.encoders)
        if not functions.normalize:
            warn_of_scale(stored, name, vectors)
        return functions.weigh(vectors, request.rank == "soft")

    def state(self) -> "StoreState":
        from hashdb.write.state import load

        return load(self.database)

    def write(self, prepare: "Prepare", train: TrainOrWait, small: bool = False) -> Report:
        return self._writer.write(prepare, train, small)

    @cached_property
    def questions(self) -> "Questions":
        from hashdb.labels import Questions

        return Questions(self.database, self.searcher)

    @cached_property
    def adder(self) -> "Adder":
        from hashdb.write.add import Adder

        return Adder(self._writer)

    @cached_property
    def _writer(self) -> "Writer":
        from hashdb.write.pipeline import Writer

        return Writer(self.database)
