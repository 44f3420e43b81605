"""One vector for each picture, from whatever a vision network puts out."""

import re
from typing import Any, Literal

import torch

from hashdb.errors import InputError

Pooling = Literal["pooler", "first token", "mean of tokens", "mean of map"]

_CLASS_TOKEN = re.compile(r"cls_token|class_token|class_embedding")


def first_recipe(network: Any, output: Any) -> Pooling:
    # A checkpoint made for classifying may lack the pooling layer, which would then be random at every load.
    is_trusted = not isinstance(getattr(getattr(network, "pooler", None), "dense", None), torch.nn.Linear)
    return "pooler" if is_trusted and getattr(output, "pooler_output", None) is not None else "first token"


def choose(network: Any, output: Any) -> Pooling:
    """Token 0 is a summary only in a network that has a class token."""
    if first_recipe(network, output) == "pooler":
        return "pooler"
    states, config = getattr(output, "last_hidden_state", None), network.config
    if states is not None and not getattr(config, "is_encoder_decoder", False):
        if states.ndim == 3:
            has_one = any(_CLASS_TOKEN.search(name) for name, _ in network.named_parameters())
            return "first token" if has_one else "mean of tokens"
        widths = getattr(config, "hidden_sizes", None) or getattr(config, "embed_dim", None)
        if states.ndim == 4 and isinstance(widths, list | tuple) and states.shape[1] == widths[-1]:
            return "mean of map"
    raise InputError(
        f"A {type(network).__name__} gives no summary of a picture that hashdb knows how to take. "
        "Choose another model, or pass a function that runs and pools this one."
    )


def pooled(output: Any, pooling: Pooling) -> torch.Tensor:
    if pooling == "pooler":
        vectors: torch.Tensor = output.pooler_output
    elif pooling == "first token":
        vectors = output.last_hidden_state[:, 0]
    else:
        vectors = output.last_hidden_state.mean((2, 3) if pooling == "mean of map" else 1)
    return vectors.flatten(1)
