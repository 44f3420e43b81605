"""The routes that only the page uses. They are left out of the API's description, and may change in any release."""

from importlib.util import find_spec

from fastapi import APIRouter, Response
from pydantic import Field

from hashdb.index.cosine.class_codes import TUNING
from hashdb.server import bodies, searching
from hashdb.server.answers import Answer, Stored
from hashdb.server.request_limits import MAX_K
from hashdb.storage import browsing
from hashdb.storage.filters import Filter, all_of
from hashdb.store import Store


class Browse(bodies.Body):
    k: int = Field(ge=1, le=MAX_K)
    labels: bodies.Labels = Field([])
    filters: bodies.Filters = Field([])
    as_of: int | None = Field(None, ge=1)
    name: bodies.Text | None = None
    """Only items whose id holds this."""


class Listing(Answer):
    items: list[Stored]
    total: int


class Defaults(Answer):
    label_weight: float
    keywords: bool


def router(store: Store) -> APIRouter:
    routes = APIRouter(prefix="/ui", include_in_schema=False)

    @routes.get("/commit")
    def commit() -> str:
        """Changes with every write. Asking does not open a file that has not changed."""
        return store.searcher.catalog(wait=False).commit.token

    @routes.get("/defaults")
    def defaults() -> Defaults:
        with store.searcher.database.reading() as (db, stored):
            several = browsing.labels_an_item(db) >= TUNING.several_labels
        weight = TUNING.several_labels_weight if several else TUNING.label_weight
        has_text = any(kind in ("VARCHAR", "VARCHAR[]") for kind in stored.metadata.values())
        return Defaults(label_weight=weight, keywords=has_text and find_spec("tantivy") is not None)

    @routes.post("/browse")
    def browse(asked: Browse) -> Response:
        with store.searcher.database.reading() as (db, stored):
            tests = [all_of(searching.conditions(asked.filters), stored), asked.name and browsing.id_holds(asked.name)]
            where, labels = " AND ".join(filter(None, tests)), tuple(map(str, asked.labels))
            wanted = Filter(where or None, labels or None, asked.as_of)
            found, total = browsing.first_items(db, stored, wanted, asked.k)
        listing = Listing(items=searching.described(Stored, found, (), store.thumbnails(found["id"])), total=total)
        return Response(listing.model_dump_json(exclude_unset=True), media_type="application/json")

    return routes
