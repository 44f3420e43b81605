"""A query, whether numbers, words or pictures, as vectors."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from hashdb.checks import keyed_by_modality
from hashdb.errors import InputError, Option
from hashdb.io import query_input
from hashdb.report import log_notes
from hashdb.scale import NARROWEST, Lengths, lengths_of
from hashdb.schema import RECIPE, Catalog, Encoder, Modality

if TYPE_CHECKING:
    from hashdb.embeddings.model import Model
    from hashdb.embeddings.own import Own

#: The models whose flaw has been noted, so that it is not repeated at each query.
_noted: "WeakSet[Model]" = WeakSet()


def query_vectors(given: Any, name: str, stored: Catalog, own: "Mapping[str, Own]") -> NDArray[np.float32]:
    """`own` has the user's functions and model objects, by modality."""
    return encoded(given, name, stored, own)[0]


def encoded(given: Any, name: str, stored: Catalog, own: "Mapping[str, Own]") -> tuple[NDArray[np.float32], bool]:
    """And whether they are of words, in a modality of pictures."""
    modality, for_pictures = stored.modality(name), False
    if query_input.has_content(given):
        encoder = modality.encoder or (_stand_in(name, own[name]) if name in own else None)
        if not (encoder and encoder.takes("text")):
            given = query_input.as_paths(given, bool(encoder))
        if contents := query_input.contents(given):
            given = _embedded(contents, name, modality._replace(encoder=encoder), own.get(name))
            for_pictures = bool(encoder and encoder.content == "pictures" and isinstance(contents[0], str))
    return query_input.matrix(given, name, modality.width), for_pictures


def _stand_in(name: str, own: "Own") -> Encoder:
    from hashdb import embeddings

    return embeddings.load(Encoder(embeddings.content_for(name, own), own.name, "", RECIPE), own).encoder


def _embedded(contents: list[Any], name: str, modality: Modality, own: "Own | None") -> Any:
    from hashdb import embeddings

    if not modality.encoder:
        raise InputError(
            f"The modality {name!r} has no encoder, so its query must be numbers or a .npy file, "
            f"not {contents[0]!r:.80}. To give it the model that made its vectors, ingest with ",
            Option("encoder", {name: "MODEL"}),
            ".",
        )
    vectors = (model := embeddings.load(modality.encoder, own)).encode_queries(contents)
    if model.flaw and model not in _noted:
        _noted.add(model)
        log_notes([embeddings.flaw_note(name, model.flaw, modality.encoder.recipe)])
    return vectors


def check_scale(stored: Catalog, modality: str, queries: NDArray[np.float32]) -> None:
    """For a search to which a query's scale matters."""
    if (usual := stored.lengths.get(modality)) and queries.shape[1] >= NARROWEST:
        Lengths(*usual).refuse_others(modality, lengths_of(queries), "The query")


def own_encoders(given: Mapping[str, Any] | None) -> dict[str, Any]:
    if not (encoders := keyed_by_modality("encoder", given)):
        return {}
    from hashdb.embeddings.own import Own

    if any(isinstance(model, str | os.PathLike) for model in encoders.values()):
        raise InputError("connect takes functions and model objects as encoders. Give a model's name to ingest.")
    return {name: Own(model) for name, model in encoders.items()}
