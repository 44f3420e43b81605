"""Pretrained models, fetched and run by their usual libraries, on a GPU when there is one. They give unit vectors."""

import hashlib
import inspect
import json
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from tqdm.asyncio import tqdm_asyncio

from hashdb.embeddings.model import BATCH, Model, Vectors
from hashdb.errors import Error, InputError, summary
from hashdb.schema import Encoder

Pooling = Literal["pooler", "first token", "mean of tokens", "mean of map"]

#: Settings, vocabularies and weights. Python files and pickled weights are never fetched.
DATA_FILES = ["*.json", "*.txt", "*.model", "*.safetensors"]
_CLASS_TOKEN = re.compile(r"cls_token|class_token|class_embedding")
#: These models were trained with prompts that their settings do not declare.
_E5, _E5_PROMPTS = re.compile(r"(^|/)(multilingual-)?e5-(small|base|large)(-v2)?$"), ("query: ", "passage: ")


class Pretrained(Model):
    def __init__(self, encoder: Encoder, read: Callable[[], Any]) -> None:
        super().__init__(encoder)
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        network, self._lacking = _without_random_weights(read)
        self._network = network.to(self.device).eval()

    @abstractmethod
    def _run(self, inputs: Sequence[Any], are_queries: bool) -> torch.Tensor: ...

    def _embed(self, inputs: Sequence[Any], are_queries: bool) -> Vectors:
        with torch.inference_mode():
            vectors = torch.nn.functional.normalize(self._run(inputs, are_queries).float()).cpu().numpy()
        if self._lacking and np.isnan(vectors).any():
            raise InputError(
                f"The model {self.encoder.name} lacks {len(self._lacking):,} of its network's weights, such as "
                f"{self._lacking[0]}, so its vectors would be random. Choose another model."
            )
        return vectors

    def width(self) -> int:
        """Refuses a model that gives one input two vectors."""
        if self._width is None:
            with _loading(self.encoder):
                first, second = (self.encode([self.sample(self.encoder.content)])[0] for _ in range(2))
            if not np.allclose(first, second, atol=1e-4):
                raise InputError(f"The model {self.encoder.name} gives another vector at each call. Choose another.")
            self._width = len(first)
        return self._width


class PictureModel(Pretrained):
    """With a text tower, as in SigLIP and CLIP, it also takes words."""

    def __init__(self, encoder: Encoder, folder: Path) -> None:
        # One backend whether or not torchvision is installed, since the two resize differently.
        self._processor = transformers.AutoImageProcessor.from_pretrained(
            folder, backend="pil", trust_remote_code=False
        )
        safely: dict[str, Any] = {"trust_remote_code": False, "use_safetensors": True}
        super().__init__(
            encoder._replace(takes_words=encoder.content == "pictures" and _has_two_towers(folder)),
            partial(transformers.AutoModel.from_pretrained, folder, dtype=torch.float32, **safely),
        )
        self._see, self._folder = getattr(self._network, "get_image_features", self._network.forward), folder
        self._pooling: Pooling | None = None
        config = self._network.config
        # SigLIP 2 was trained on lower case, and its tokenizer leaves that to the caller.
        self._lowers = config.model_type in ("siglip", "siglip2")
        if self._lowers and encoder.content == "text" and encoder.recipe == 2:
            self._lowers = False
            if self._tokenizer.tokenize("A") != self._tokenizer.tokenize("a"):
                self.flaw = "it keeps capitals, which the model was not trained on"
        if config.model_type == "vit_mae" and encoder.recipe == 1:
            self.flaw = "it hides other parts of a picture at each call"
        elif config.model_type == "vit_mae":
            config.mask_ratio = 0.0

    def _prepare(self, picture: Image.Image) -> dict[str, torch.Tensor]:
        """A model that keeps a picture's proportions, as NaFlex does, takes its shape and a mask beside the pixels."""
        taken = {"pixel_values", *inspect.signature(self._see).parameters}
        return {
            name: own for name, own in self._processor(images=picture, return_tensors="pt").items() if name in taken
        }

    def prefixed(self, texts: Sequence[str], are_queries: bool) -> list[str]:
        return [text.lower() if self._lowers else text for text in super().prefixed(texts, are_queries)]

    def _run(self, inputs: Sequence[Any], are_queries: bool) -> torch.Tensor:
        if isinstance(inputs[0], str):
            # SigLIP reads its last position and was trained with full padding, so less would give other vectors.
            tokenizer, limit = self._tokenizing()
            full = {"padding": "max_length", "max_length": limit, "truncation": True}
            tokens = tokenizer(self.prefixed(inputs, are_queries), return_tensors="pt", **full)
            return _pooled(self._network.get_text_features(**tokens.to(self.device)), "pooler")
        if len({one["pixel_values"].shape for one in inputs}) > 1:
            return torch.cat([self._run([one], are_queries) for one in inputs])
        output = self._see(**{name: torch.cat([one[name] for one in inputs]).to(self.device) for name in inputs[0]})
        self._pooling = self._pooling or self._pooling_for(output)
        return _pooled(output, self._pooling)

    def _pooling_for(self, output: Any) -> Pooling:
        first, right = _first_pooling(self._network, output), _pooling(self._network, output)
        if self.encoder.recipe > 1:
            if right is None:
                raise InputError(
                    f"A {type(self._network).__name__} gives no summary of a picture that hashdb knows how to take. "
                    "Choose another model, or pass a function that runs and pools this one."
                )
            return right
        if right != first:
            self.flaw = "its vectors are one part of the model's output, and no summary of the picture"
        return first

    def _tokenizing(self) -> tuple[Any, int]:
        return self._tokenizer, self._network.config.text_config.max_position_embeddings

    @cached_property
    def _tokenizer(self) -> Any:
        """Not loaded for pictures alone, since it may need packages that they do not."""
        with _loading(self.encoder):
            return transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)


class TextModel(Pretrained):
    def __init__(self, encoder: Encoder, folder: Path) -> None:
        from sentence_transformers import SentenceTransformer

        safely: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        # A CPU is several times slower at 16 bits than at 32.
        weights = {"use_safetensors": True, "dtype": "auto" if torch.accelerator.is_available() else torch.float32}
        super().__init__(
            encoder, partial(SentenceTransformer, str(folder), device="cpu", model_kwargs=weights, **safely)
        )
        prompts = self._network.prompts
        usual = prompts.get(self._network.default_prompt_name or "") or ""

        def chosen(query: str, document: str) -> tuple[str, str]:
            query = prompts.get("query") or query
            document = next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), document)
            first, second = encoder.query_prefix, encoder.document_prefix
            return query if first is None else first, document if second is None else second

        right = chosen(*_E5_PROMPTS if _E5.search(encoder.name) else (usual, usual))
        used = {1: (usual, usual), 2: chosen(usual, usual)}.get(encoder.recipe, right)
        self._query_prompt, self._document_prompt = used
        if used != right:
            self.flaw = "it leaves out the model's query and document prompts"
        elif encoder.recipe == 1 and _has_two_towers(folder):
            self.flaw = "it pads a text only to the longest of its batch, on which its vector may then depend"

    def _run(self, inputs: Sequence[Any], are_queries: bool) -> torch.Tensor:
        network = self._network
        options: dict[str, Any] = {"batch_size": BATCH, "convert_to_tensor": True, "show_progress_bar": False}
        if self.encoder.recipe == 1:
            vectors: Any = network.encode(list(inputs), **options)
        elif are_queries:
            vectors = network.encode_query(list(inputs), prompt=self._query_prompt, **options)
        else:
            vectors = network.encode_document(list(inputs), prompt=self._document_prompt, **options)
        return torch.as_tensor(vectors)

    def prefixed(self, texts: Sequence[str], are_queries: bool) -> list[str]:
        return [(self._query_prompt if are_queries else self._document_prompt) + text for text in texts]

    def _tokenizing(self) -> tuple[Any, int | None]:
        tokenizer = self._network.tokenizer
        return getattr(tokenizer, "tokenizer", tokenizer), self._network.max_seq_length


class _Progress(tqdm_asyncio):  # type: ignore[type-arg]
    """Silent for a model that is already in the cache."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        options.update(disable=None, delay=2, leave=False)
        super().__init__(*arguments, **options)


def locate(encoder: Encoder) -> tuple[Encoder, Path]:
    """A revision is the Hub's commit, or a checksum of a local folder. An empty one asks for the newest."""
    # A folder may have been saved to since this process last looked, as it is after more training.
    is_open = not encoder.revision and Path(encoder.name).is_absolute()
    return _located.__wrapped__(encoder) if is_open else _located(encoder)


@lru_cache
def _located(encoder: Encoder) -> tuple[Encoder, Path]:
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


def _checksum(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in DATA_FILES for path in folder.rglob(pattern)):
        with path.open("rb") as file:
            digest.update(path.relative_to(folder).as_posix().encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


def _refuse_code(name: str, folder: Path) -> None:
    """Sentence Transformers imports whichever classes a model's settings name."""
    try:
        named = [step["type"] for path in folder.glob("modules.json") for step in json.loads(path.read_bytes())]
        settings = [json.loads(path.read_bytes()) for path in folder.glob("*/config.json")]
        named += [step["activation_function"] for step in settings if "activation_function" in step]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"The settings of the model {name} cannot be read: {error}") from error
    for found in named:
        if not str(found).startswith(("sentence_transformers.", "torch.nn.")):
            raise InputError(f"The model {name} asks to run {found}, and hashdb never runs a model's own code.")


@lru_cache(4)
def load(encoder: Encoder, folder: Path) -> Pretrained:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    with _loading(encoder):
        if encoder.content == "pictures" or (encoder.recipe > 1 and _has_two_towers(folder)):
            return PictureModel(encoder, folder)
        return TextModel(encoder, folder)


def _without_random_weights(read: Callable[[], Any]) -> tuple[Any, list[str]]:
    """The network, and the weights that its checkpoint lacks, which Transformers draws anew at each load.

    They are set to NaN, so that a vector shows whether it depends on them. An unused pooling layer does no harm.
    """
    state, network = torch.get_rng_state(), read()
    if state.equal(torch.get_rng_state()):
        return network, []
    pairs = zip(network.named_parameters(), read().parameters(), strict=True)
    lacking = {name: weight for (name, weight), again in pairs if not weight.equal(again)}
    for weight in lacking.values():
        weight.data.fill_(torch.nan)
    return network, [*lacking]


def _has_two_towers(folder: Path) -> bool:
    """Whether it puts pictures and words in one space."""
    settings = json.loads(path.read_bytes()) if (path := folder / "config.json").exists() else {}
    kind = settings.get("model_type")
    mapping = transformers.models.auto.modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES
    return kind in mapping


@contextmanager
def _loading(encoder: Encoder) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        named = re.search(r"requires the (\S+) library", str(error))
        package = error.name or (named and named[1].lower())
        cure = f"the package {package}. Run: pip install {package}" if package else f"a package: {summary(error)}"
        raise Error(f"The model {encoder.name} needs {cure}") from error
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot load {encoder.name} as a model for {encoder.content}: {summary(error)}") from error


def _first_pooling(network: Any, output: Any) -> Pooling:
    # A checkpoint made for classifying may lack the pooling layer, which would then be random at every load.
    is_trusted = not isinstance(getattr(getattr(network, "pooler", None), "dense", None), torch.nn.Linear)
    return "pooler" if is_trusted and getattr(output, "pooler_output", None) is not None else "first token"


def _pooling(network: Any, output: Any) -> Pooling | None:
    """Token 0 is a summary only in a network that has a class token."""
    if _first_pooling(network, output) == "pooler":
        return "pooler"
    states, config = getattr(output, "last_hidden_state", None), network.config
    if states is not None and not getattr(config, "is_encoder_decoder", False):
        if states.ndim == 3:
            has_one = any(_CLASS_TOKEN.search(name) for name, _ in network.named_parameters())
            return "first token" if has_one else "mean of tokens"
        widths = getattr(config, "hidden_sizes", None) or getattr(config, "embed_dim", None)
        if states.ndim == 4 and isinstance(widths, list | tuple) and states.shape[1] == widths[-1]:
            return "mean of map"
    return None


def _pooled(output: Any, pooling: Pooling) -> torch.Tensor:
    if pooling == "pooler":
        vectors: torch.Tensor = output.pooler_output
    elif pooling == "first token":
        vectors = output.last_hidden_state[:, 0]
    else:
        vectors = output.last_hidden_state.mean((2, 3) if pooling == "mean of map" else 1)
    return vectors.flatten(1)
