"""Pretrained models, through their usual libraries, on a GPU when there is one. They give unit vectors."""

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
from PIL import Image

from hashdb.embeddings.model import BATCH, Model, Vectors, count_longer
from hashdb.errors import Error, InputError, summary
from hashdb.schema import Encoder

Pooling = Literal["pooler", "first token", "mean of tokens", "mean of map"]

_CLASS_TOKEN = re.compile(r"cls_token|class_token|class_embedding")
#: These models were trained with prompts that their settings do not declare.
_E5, _E5_PROMPTS = re.compile(r"(^|/)(multilingual-)?e5-(small|base|large)(-v2)?$"), ("query: ", "passage: ")


class Pretrained(Model):
    def __init__(self, encoder: Encoder, read: Callable[[], Any]) -> None:
        super().__init__(encoder)
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self._width: int | None = None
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
            full = {"padding": "max_length", "max_length": self._most_tokens, "truncation": True}
            tokens = self._tokenizer(self.prefixed(inputs, are_queries), return_tensors="pt", **full)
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

    def _count_cut(self, texts: Sequence[str]) -> int:
        return count_longer(self._tokenizer, self.prefixed(texts, False), self._most_tokens)

    @property
    def _most_tokens(self) -> int:
        return int(self._network.config.text_config.max_position_embeddings)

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

    def _count_cut(self, texts: Sequence[str]) -> int:
        tokenizer, limit = self._network.tokenizer, self._network.max_seq_length
        whole = [self._document_prompt + text for text in texts]
        return count_longer(getattr(tokenizer, "tokenizer", tokenizer), whole, limit) if callable(tokenizer) else 0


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
    settings = json.loads(path.read_text()) if (path := folder / "config.json").exists() else {}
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
