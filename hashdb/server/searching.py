"""A search request as a call of `Store.search`, and its rows as hits."""

import base64
from typing import Any

import pyarrow as pa

from hashdb.server import contents
from hashdb.server.answers import Hit, Hits
from hashdb.server.bodies import Search
from hashdb.storage.filters import Condition
from hashdb.store import Store, backend


def search(store: Store, asked: Search) -> Hits:
    if asked.modality is not None and (asked.texts or asked.pictures):
        modality = backend(store).catalog().modality(asked.modality)
        contents.require(asked.modality, modality, "text" if asked.texts else "pictures")
    found = store.search(
        asked.modality,
        # Always a list, since a lone string could name a .npy file.
        asked.vectors or asked.texts or asked.pictures,
        label=asked.labels or None,
        where=backend(store).where([Condition(**dict(given)) for given in asked.filters]),
        **asked.model_dump(include={"id", "k", "radius", "as_of", "last_k", "rank", "rerank", "columns"}),
    )
    hits = [_hit(row) for row in found.set_column(1, "id", found["id"].cast(pa.string())).to_pylist()]
    if asked.thumbnails:
        for hit, jpeg in zip(hits, store.thumbnails(found["id"]), strict=True):
            hit.thumbnail = base64.b64encode(jpeg).decode() if jpeg else None
    return Hits(hits=hits)


def _hit(row: dict[str, Any]) -> Hit:
    own = {name: row.pop(name) for name in ("query", "id", "distance", "labels", "round") if name in row}
    return Hit(**own, metadata=row) if row else Hit(**own)
