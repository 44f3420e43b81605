"""From a model's name to a folder of its files, and the revision that identifies them."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tqdm.asyncio import tqdm_asyncio

from hashdb.errors import InputError, summary
from hashdb.schema import Encoder

#: Settings, vocabularies and weights. Python files and pickled weights are never fetched.
DATA_FILES = ["*.json", "*.txt", "*.model", "*.safetensors"]


class _Progress(tqdm_asyncio):  # type: ignore[type-arg]
    """Silent for a model that is already in the cache."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        options.update(disable=None, delay=2, leave=False)
        super().__init__(*arguments, **options)


@lru_cache
def locate(encoder: Encoder) -> tuple[Encoder, Path]:
    """A revision is the Hub's commit, or a checksum of a local folder. An empty one asks for the newest."""
    folder = Path(encoder.name)
    if folder.is_absolute():
        if not folder.is_dir():
            raise InputError(f"The encoder's folder {folder} does not exist.")
        revision = _checksum(folder)
        if encoder.revision not in ("", revision):
            raise InputError(
                f"The model in {folder} has changed from revision {encoder.revision} to {revision}, and a modality "
                "cannot mix two. Put the old files back, or ingest into another store."
            )
    else:
        try:
            folder = Path(
                snapshot_download(
                    encoder.name, revision=encoder.revision or None, allow_patterns=DATA_FILES, tqdm_class=_Progress
                )
            )
        except Exception as error:  # the Hub's client passes on the errors of whichever HTTP library it uses
            raise InputError(f"Cannot fetch the model {encoder.name}: {summary(error)}") from error
        revision = folder.name
    _refuse_code(encoder.name, folder)
    return encoder._replace(revision=revision), folder


def reads_pictures(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("preprocessor_config.json", "processor_config.json"))


def _checksum(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in DATA_FILES for path in folder.rglob(pattern)):
        with path.open("rb") as file:
            digest.update(path.relative_to(folder).as_posix().encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


def _refuse_code(name: str, folder: Path) -> None:
    """Sentence Transformers imports whichever classes a model's settings name."""
    try:
        named = [step["type"] for path in folder.glob("modules.json") for step in json.loads(path.read_text())]
        settings = [json.loads(path.read_text()) for path in folder.glob("*/config.json")]
        named += [step["activation_function"] for step in settings if "activation_function" in step]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"The settings of the model {name} cannot be read: {error}") from error
    for found in named:
        if not str(found).startswith(("sentence_transformers.", "torch.nn.")):
            raise InputError(f"The model {name} asks to run {found}, and hashdb never runs a model's own code.")
