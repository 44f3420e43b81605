"""Pictures and words in, vectors out, by pretrained models. Only `load` needs the `encoders` extra."""

import threading
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from hashdb.errors import missing_extra
from hashdb.forks import freed_in_child
from hashdb.schema import Encoder

if TYPE_CHECKING:
    from hashdb.embeddings.models import Model

_loading = freed_in_child(threading.Lock())


def full_name(name: str) -> str:
    """A folder is recorded by its full path, so that the store finds it from any working directory."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def load(encoder: Encoder) -> "Model":
    """With an empty revision, the model as it is now. The result's `encoder` says which revision that was."""
    try:
        from hashdb.embeddings import checkpoints, models  # noqa: F401 - so that nothing is fetched without the extra

        with _loading:
            return _model(*checkpoints.locate(encoder))
    except ModuleNotFoundError as error:
        raise missing_extra("encoders", f"Encoding {encoder.content}", error) from error


@lru_cache(4)
def _model(encoder: Encoder, folder: Path) -> "Model":
    from hashdb.embeddings import models

    return models.load(encoder, folder)
