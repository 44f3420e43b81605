"""The two kinds of model, through their usual libraries, on a GPU when there is one."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image

from hashdb.embeddings import pictures
from hashdb.errors import InputError, summary
from hashdb.forks import freed_in_child
from hashdb.schema import Encoder

BATCH = 32


class Picture(NamedTuple):
    #: At the model's size, so that a batch of large photographs takes little memory.
    prepared: torch.Tensor
    thumbnail: bytes


class Model(ABC):
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self._lock = freed_in_child(threading.Lock())  # tokenizers cannot be shared between threads

    def encode(self, inputs: Sequence[Any]) -> NDArray[np.float32]:
        """Unit vectors, from strings or from the `prepared` part of pictures."""
        with self._lock, torch.inference_mode():
            vectors = torch.cat([self._embed(inputs[start : start + BATCH]) for start in range(0, len(inputs), BATCH)])
            return torch.nn.functional.normalize(vectors.float()).cpu().numpy()

    @abstractmethod
    def encode_queries(self, queries: Sequence[Any]) -> NDArray[np.float32]: ...

    @abstractmethod
    def _embed(self, inputs: Sequence[Any]) -> torch.Tensor: ...


class PictureModel(Model):
    def __init__(self, encoder: Encoder, folder: Path) -> None:
        super().__init__(encoder)
        # One backend whether or not torchvision is installed, since the two resize differently.
        self._processor = transformers.AutoImageProcessor.from_pretrained(
            folder, backend="pil", trust_remote_code=False
        )
        network = transformers.AutoModel.from_pretrained(
            folder, trust_remote_code=False, use_safetensors=True, dtype=torch.float32
        )
        self._network = network.to(self.device).eval()
        # A checkpoint made for classifying may lack the pooling layer, which would then be random at every load.
        self._pools = not isinstance(getattr(getattr(network, "pooler", None), "dense", None), torch.nn.Linear)

    def open(self, given: bytes | Path | Image.Image) -> Picture:
        picture = pictures.upright(given)
        return Picture(
            self._processor(images=picture, return_tensors="pt")["pixel_values"][0], pictures.thumbnail(picture)
        )

    def encode_queries(self, queries: Sequence[Any]) -> NDArray[np.float32]:
        try:
            given = [Path(query).expanduser() if isinstance(query, str | os.PathLike) else query for query in queries]
            if not all(isinstance(query, bytes | Path | Image.Image) for query in given):
                raise InputError("a picture is given as a path, as bytes or as a Pillow image")
            return self.encode([self.open(query).prepared for query in given])
        except InputError as error:
            raise InputError(f"Cannot use the query: {error}.") from error

    def _embed(self, inputs: Sequence[Any]) -> torch.Tensor:
        run = getattr(self._network, "get_image_features", self._network)
        output = run(pixel_values=torch.stack(list(inputs)).to(self.device))
        pooled = getattr(output, "pooler_output", None) if self._pools else None
        vectors: torch.Tensor = output.last_hidden_state[:, 0] if pooled is None else pooled
        return vectors.flatten(1)


class TextModel(Model):
    def __init__(self, encoder: Encoder, folder: Path) -> None:
        from sentence_transformers import SentenceTransformer

        super().__init__(encoder)
        self._network = SentenceTransformer(
            str(folder),
            device=str(self.device),
            trust_remote_code=False,
            local_files_only=True,
            model_kwargs={"use_safetensors": True},
        )

    def encode_queries(self, queries: Sequence[Any]) -> NDArray[np.float32]:
        if not all(isinstance(query, str) and query.strip() for query in queries):
            raise InputError("A query in words must be a string that is not blank.")
        return self.encode(queries)

    def _embed(self, inputs: Sequence[Any]) -> torch.Tensor:
        vectors: torch.Tensor = self._network.encode(
            list(inputs), batch_size=BATCH, convert_to_tensor=True, show_progress_bar=False
        )
        return vectors


def load(encoder: Encoder, folder: Path) -> Model:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        return PictureModel(encoder, folder) if encoder.content == "pictures" else TextModel(encoder, folder)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot load {encoder.name} as a model for {encoder.content}: {summary(error)}") from error
