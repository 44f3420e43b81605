"""A function or a model object of the user's as an encoder. A store cannot keep it, and only recognises it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hashdb.embeddings.model import Model, Vectors
from hashdb.errors import Error, InputError, Option, summary
from hashdb.schema import OWN, Content, Encoder

#: The revision of an encoder that fails on the sample, as one that looks its inputs up in a table does.
UNCHECKED = "unchecked"
#: A revision is this many projections of the sample's unit vector, each of about size one.
PROJECTIONS = 8
#: How far each may move. Less would refuse the same model at another precision, and more would accept a similar one.
TOLERANCE = 0.2


class Own:
    """What the user gave, and its vectors for the samples."""

    def __init__(self, given: Any) -> None:
        if not (callable(given) or hasattr(given, "encode") or hasattr(given, "embed_documents")):
            kinds = "a model's name or folder, a function, or an object with an encode method"
            raise InputError(Option("encoder"), f" takes {kinds}, not {given!r:.80}.")
        self.given, self.name = given, OWN + getattr(given, "__name__", type(given).__name__)
        self._samples: dict[Content, Vectors | None] = {}
        self._models: dict[Encoder, OwnModel] = {}

    def sampled(self, content: Content) -> Vectors | None:
        if content not in self._samples:
            model, vector = OwnModel(Encoder(content, self.name, ""), self.given), None
            with suppress(Error):
                vector = model.encode([model.sample(content)])[0]
            self._samples[content] = vector
        return self._samples[content]

    def load(self, encoder: Encoder) -> "OwnModel":
        """With an empty revision, the result's `encoder` says what it is. Otherwise it must be that one."""
        if encoder in self._models:
            return self._models[encoder]
        asked, vector = encoder, self.sampled(encoder.content)
        revision = UNCHECKED if vector is None else " ".join(f"{value:.2f}" for value in _projected(vector))
        if not encoder.revision:
            words = self.sampled("text") if encoder.content == "pictures" and vector is not None else None
            shared = words is not None and vector is not None and len(words) == len(vector)
            encoder = encoder._replace(revision=revision, takes_words=shared)
        elif not _are_close(encoder.revision, revision):
            raise InputError(
                f"{self.name} gives other vectors than {encoder.name}, which made the stored ones, and a modality "
                "cannot mix two. Pass that encoder, or use another store."
            )
        return self._models.setdefault(asked, OwnModel(encoder, self.given, None if vector is None else len(vector)))


class OwnModel(Model):
    def __init__(self, encoder: Encoder, given: Any, width: int | None = None) -> None:
        super().__init__(encoder, width)
        self._given = given

    def _embed(self, inputs: Sequence[Any], are_queries: bool) -> Vectors:
        name, inputs = self.encoder.name, self.prefixed(inputs, are_queries) if isinstance(inputs[0], str) else inputs
        try:
            output = self._call(list(inputs), are_queries)
            with np.errstate(over="ignore"):
                vectors = np.array(output.tolist() if hasattr(output, "detach") else output, np.float32, order="C")
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"The encoder {name} failed: {type(error).__name__}: {summary(error)}") from error
        if vectors.ndim != 2 or len(vectors) != len(inputs) or not vectors.size:
            raise InputError(
                f"The encoder {name} must take a list and give a vector for each element. "
                f"For a list of {len(inputs)}, it gave the shape {vectors.shape}."
            )
        self._width = self._width or vectors.shape[1]
        if vectors.shape[1] != self._width:
            raise InputError(f"The encoder {name} gave vectors of {self._width} values, then of {vectors.shape[1]}.")
        if not np.isfinite(vectors).all():
            raise InputError(f"The encoder {name} gave a value that is not a finite float32 number.")
        return vectors

    def _call(self, inputs: list[Any], are_queries: bool) -> Any:
        given, prefix = self._given, self.encoder.query_prefix if are_queries else self.encoder.document_prefix
        if hasattr(given, "embed_documents"):  # LangChain
            return [*map(given.embed_query, inputs)] if are_queries else given.embed_documents(inputs)
        if hasattr(given, "encode_document"):  # Sentence Transformers, whose own prompt gives way to a prefix
            run = given.encode_query if are_queries else given.encode_document
            return run(inputs) if prefix is None else run(inputs, prompt="")
        return getattr(given, "encode", given)(inputs)

    def _tokenizing(self) -> tuple[Any, int | None]:
        return getattr(self._given, "tokenizer", None), getattr(self._given, "max_seq_length", None)


def _projected(vector: Vectors) -> Any:
    # The legacy generator, since only its numbers are the same in every NumPy.
    directions = np.random.RandomState(0).standard_normal((PROJECTIONS, len(vector)))
    return directions @ vector / (np.linalg.norm(vector.astype(np.float64)) or 1)


def _are_close(stored: str, found: str) -> bool:
    if UNCHECKED in (stored, found):
        return stored == UNCHECKED
    return all(abs(float(a) - float(b)) <= TOLERANCE for a, b in zip(stored.split(), found.split(), strict=True))
