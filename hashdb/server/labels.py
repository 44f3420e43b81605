"""The routes that ask what the labels can tell. Each runs in a thread of its own."""

from typing import Any

import pyarrow as pa
from fastapi import APIRouter

from hashdb.labels import Questions
from hashdb.server import answers, bodies, contents
from hashdb.server.request_limits import MAX_PAIRS
from hashdb.store import Store


def router(store: Store) -> APIRouter:
    routes = APIRouter()

    @routes.post("/classify")
    def classify(asked: bodies.Classify) -> answers.Predictions:
        """The k likeliest labels of each query, the likeliest first."""
        if asked.vectors is None:
            modality = store.searcher.catalog().modality(asked.modality)
            contents.require_of_query(asked.modality, modality, "text" if asked.texts else "pictures")
        found = store.classify(asked.modality, contents.query(asked), asked.k)
        return answers.Predictions(predictions=_rows(found))

    @routes.post("/duplicates")
    def duplicates(asked: bodies.Duplicates) -> answers.Pairs:
        """Pairs of items whose vectors are nearly the same, the nearest first."""
        return answers.Pairs(pairs=_rows(Questions(store.searcher).duplicates(asked.modality, asked.radius, MAX_PAIRS)))

    @routes.post("/audit")
    def audit(asked: bodies.Review) -> answers.Doubts:
        """The labels that look wrong, the worst first."""
        return answers.Doubts(items=_rows(store.audit(asked.modality, asked.k)))

    @routes.post("/suggest")
    def suggest(asked: bodies.Review) -> answers.Suggestions:
        """The unlabelled items most worth labelling."""
        return answers.Suggestions(items=_rows(store.suggest(asked.modality, asked.k)))

    return routes


def _rows(found: pa.Table) -> list[Any]:
    return [row | {name: str(row[name]) for name in ("id", "other") if name in row} for row in found.to_pylist()]
