"""What every kind of encoder does. It needs no extra until it is given a picture."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hashdb.errors import InputError, missing_extra
from hashdb.forks import freed_in_child
from hashdb.schema import Content, Encoder

if TYPE_CHECKING:
    from PIL import Image

Vectors = NDArray[np.float32]

BATCH = 32
#: Stores recognise a function by its vector for these words, so they can never change.
SAMPLE_WORDS = "A quick brown fox jumps over the lazy dog, 12 times."


class Picture(NamedTuple):
    #: At the model's size, so that a batch of large photographs takes little memory.
    prepared: Any
    thumbnail: bytes
    #: The first recipe reads it as another picture than the current one does.
    misread: bool


class Model(ABC):
    def __init__(self, encoder: Encoder, width: int | None = None) -> None:
        self.encoder, self._width = encoder, width
        #: What the encoder's recipe does wrong with this model, if it is an earlier one.
        self.flaw: str | None = None
        self._lock = freed_in_child(threading.Lock())  # tokenizers cannot be shared between threads

    @abstractmethod
    def _embed(self, inputs: Sequence[Any], are_queries: bool) -> Vectors:
        """From strings, or from the `prepared` part of pictures."""

    @abstractmethod
    def _tokenizing(self) -> tuple[Any, int | None]:
        """Its tokenizer and the most tokens that it reads, as far as they are known."""

    def width(self) -> int | None:
        """Of its vectors, found by trying it on a sample. None if it cannot take the sample."""
        return self._width

    def _prepare(self, picture: "Image.Image") -> Any:
        return picture

    def encode(self, inputs: Sequence[Any], are_queries: bool = False) -> Vectors:
        with self._lock:
            starts = range(0, len(inputs), BATCH)
            return np.vstack([self._embed(inputs[start : start + BATCH], are_queries) for start in starts])

    def count_cut(self, texts: Sequence[str]) -> int:
        """How many of these documents are longer than the model reads."""
        with self._lock:
            tokenizer, limit = self._tokenizing()
            if not (limit and callable(tokenizer)):
                return 0
            tokens = tokenizer(self.prefixed(texts, False), truncation=True, max_length=limit + 1, padding=False)
        return sum(len(own) > limit for own in tokens["input_ids"])

    def prefixed(self, texts: Sequence[str], are_queries: bool) -> list[str]:
        prefix = self.encoder.query_prefix if are_queries else self.encoder.document_prefix
        return [(prefix or "") + text for text in texts]

    def open(self, given: "bytes | Path | Image.Image") -> Picture:
        pictures = _pictures()
        picture = pictures.upright(given)
        thumbnail, first = pictures.thumbnail(picture), pictures.as_first_read(picture)
        if misread := self.encoder.recipe == 1 and first is not None:
            picture = first
        return Picture(self._prepare(picture), thumbnail, misread)

    def sample(self, content: Content) -> Any:
        """An input for `encode`, to try the model on."""
        return SAMPLE_WORDS if content == "text" else self._prepare(_pictures().sample())

    def encode_queries(self, queries: Sequence[Any]) -> Vectors:
        """Strings are words, and anything else is a picture."""
        inputs = list(map(self._query, queries))
        if len({isinstance(query, str) for query in queries}) > 1:
            return np.vstack([self.encode([one], True) for one in inputs])
        return self.encode(inputs, True)

    def _query(self, query: Any) -> Any:
        if isinstance(query, str) and not self.encoder.takes("text"):
            raise InputError(
                f"Cannot use the query {query!r:.80}: no such picture exists, and {self.encoder.name} reads no words. "
                "To find pictures by words, encode them with a model such as SigLIP."
            )
        if isinstance(query, str) and query.strip():
            return query
        if isinstance(query, str) or not self.encoder.takes("pictures"):
            raise InputError("A query in words must be a string that is not blank.")
        try:
            given = Path(query).expanduser() if isinstance(query, os.PathLike) else query
            if not (isinstance(given, bytes | Path) or hasattr(given, "getexif")):
                raise InputError("a picture is given as a path, as bytes or as a Pillow image")
            return self.open(given).prepared
        except InputError as error:
            raise InputError(f"Cannot use the query: {error}.") from error


def opened_only(given: bytes | Path) -> Picture:
    """Refuses a picture as a model would, and keeps nothing of it."""
    _pictures().upright(given)
    return Picture(b"", b"", False)


@contextmanager
def needs_extra(content: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_extra("encoders", f"Encoding {content}", error) from error


def _pictures() -> Any:
    with needs_extra("pictures"):
        from hashdb.embeddings import pictures
    return pictures
