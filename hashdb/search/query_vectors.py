"""A query, whether numbers, words or pictures, as vectors."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError, Message, Option
from hashdb.io import query_input
from hashdb.report import log_notes
from hashdb.scale import Lengths, query_warning
from hashdb.schema import RECIPE, Catalog, Encoder, Modality

if TYPE_CHECKING:
    from hashdb.embeddings.model import Model
    from hashdb.embeddings.own import Own

#: The models that a note has been logged of, so that it is not repeated at each query.
_noted_flaws: "WeakSet[Model]" = WeakSet()
_noted_ranks: "WeakSet[Model]" = WeakSet()


def query_vectors(
    given: Any, name: str, stored: Catalog, own: "Mapping[str, Own]", by_codes: bool = False
) -> NDArray[np.float32]:
    """`own` has the user's functions and model objects, by modality."""
    modality = stored.modality(name)
    if modality.encoder is None and name not in own and isinstance(given, str):
        given = query_input.as_path(given)
    if contents := query_input.contents(given):
        given = _encoded(contents, name, modality, own.get(name), by_codes)
    return query_input.matrix(given, name, modality.width)


def _encoded(contents: list[Any], name: str, modality: Modality, own: "Own | None", by_codes: bool) -> Any:
    from hashdb import embeddings

    if not (encoder := modality.encoder or (own and Encoder(embeddings.content_for(name, own), own.name, "", RECIPE))):
        raise InputError(
            f"The modality {name!r} has no encoder, so its query must be numbers or a .npy file, "
            f"not {contents[0]!r:.80}. To give it the model that made its vectors, ingest with ",
            Option("encoder", {name: "MODEL"}),
            ".",
        )
    model = embeddings.load(encoder, own)
    if encoder.content == "pictures":
        contents = [*map(query_input.picture_or_words, contents)]
    vectors = model.encode_queries(contents)
    if model.flaw and model not in _noted_flaws:
        _noted_flaws.add(model)
        log_notes([embeddings.flaw_note(name, model.flaw, encoder.recipe)])
    if by_codes and encoder.content == "pictures" and isinstance(contents[0], str) and model not in _noted_ranks:
        _noted_ranks.add(model)
        cure = Option("rank", "cosine")
        log_notes([Message("The codes were learned from pictures, and suit words less well. Search with ", cure, ".")])
    return vectors


def warn_of_scale(stored: Catalog, modality: str, queries: NDArray[np.float32]) -> None:
    """For a search to which a query's scale matters."""
    if (usual := stored.lengths.get(modality)) and (warning := query_warning(modality, queries, Lengths(*usual))):
        log_notes([warning])
