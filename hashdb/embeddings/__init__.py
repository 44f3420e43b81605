"""Pictures and words in, vectors out. Only a model that is given by name needs the `encoders` extra."""

import os
import threading
from pathlib import Path

from hashdb.embeddings.model import Model, needs_extra
from hashdb.embeddings.own import Own
from hashdb.errors import InputError
from hashdb.forks import freed_in_child
from hashdb.schema import OWN, Content, Encoder

_loading = freed_in_child(threading.Lock())


def name_of(model: str | Own) -> str:
    """A folder is recorded by its full path, so that the store finds it from any working directory."""
    if isinstance(model, Own):
        return model.name
    folder = Path(model).expanduser()
    return str(folder.resolve()) if os.path.isdir(folder) else model  # noqa: PTH112 - it may be no valid path


def content_for(modality: str, model: str | Own) -> Content:
    """What a model reads, where no column shows it."""
    if isinstance(model, Own):
        order: list[Content] = ["pictures", "text"] if modality == "image" else ["text", "pictures"]
        return next((content for content in order if model.sampled(content) is not None), order[0])
    with needs_extra("words or pictures"):
        from hashdb.embeddings import pretrained

    _, folder = pretrained.locate(Encoder("text", name_of(model), ""))
    reads_pictures = any((folder / name).exists() for name in ("preprocessor_config.json", "processor_config.json"))
    return "pictures" if modality != "text" and reads_pictures else "text"


def load(encoder: Encoder, own: Own | None = None) -> Model:
    """With an empty revision, the model as it is now. The result's `encoder` says which revision that was."""
    if encoder.name.startswith(OWN):
        if own is None:
            raise InputError(
                f"These vectors were made by {encoder.name}, and a store keeps no code. "
                "Give vectors, or in Python pass it to connect as encoder={MODALITY: ...}."
            )
        return own.load(encoder)
    with needs_extra(encoder.content):
        from hashdb.embeddings import pretrained

        with _loading:
            return pretrained.load(*pretrained.locate(encoder._replace(takes_words=False)))


def flaw_note(name: str, flaw: str, recipe: int = 1) -> str:
    return (
        f"The modality {name!r} is encoded as hashdb 0.{recipe} did it, so that new vectors match the stored ones: "
        f"{flaw}. To mend that, reembed it."
    )
