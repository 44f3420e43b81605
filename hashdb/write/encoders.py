"""Which encoder each modality has after a chunk. It keeps its first, unless that is only the user's word."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hashdb import embeddings
from hashdb.checks import keyed_by_modality
from hashdb.embeddings.own import Own
from hashdb.errors import InputError, Message, Option
from hashdb.io.roles import Schema
from hashdb.schema import DEFAULT_ENCODERS, OWN, RECIPE, Content, Encoder, Modality


@dataclass(frozen=True)
class EncoderOptions:
    """Each is by modality."""

    models: Mapping[str, str | Own] = field(default_factory=dict)
    query_prefixes: Mapping[str, str] = field(default_factory=dict)
    document_prefixes: Mapping[str, str] = field(default_factory=dict)
    #: The functions and objects that the store has been given before.
    known: Mapping[str, Own] = field(default_factory=dict)

    @classmethod
    def of(cls, encoder: Any, query_prefix: Any, document_prefix: Any, known: Mapping[str, Own]) -> "EncoderOptions":
        """From a caller's keywords."""

        def model(name: str, given: Any) -> str | Own:
            if isinstance(given, str | os.PathLike):
                return str(given)
            return known[name] if name in known and known[name].given == given else Own(given)

        models = {name: model(name, given) for name, given in keyed_by_modality("encoder", encoder).items()}
        prefixes = _prefixes("query_prefix", query_prefix), _prefixes("document_prefix", document_prefix)
        return cls(models, *prefixes, known)

    @property
    def own(self) -> dict[str, Own]:
        return {**self.known, **{name: model for name, model in self.models.items() if isinstance(model, Own)}}


def _prefixes(option: str, given: Any) -> Mapping[str, str]:
    prefixes = keyed_by_modality(option, given)
    if not all(isinstance(prefix, str) for prefix in prefixes.values()):
        raise InputError(Option(option), f" must map modalities to strings, not {given!r}.")
    return prefixes


def resolve(source: str, schema: Schema, stored: Mapping[str, Modality], asked: EncoderOptions) -> dict[str, Encoder]:
    """For the modalities that the chunk or the options say something of. A new one has no revision yet."""
    named = {*asked.models, *asked.query_prefixes, *asked.document_prefixes}
    if unused := sorted(named - {*schema.contents, *schema.vectors, *stored}):
        problem = f"{source} has no pictures or words for the modality {unused[0]!r}, and nothing to encode."
        raise InputError(f"{problem} Name their column with ", Option("modality", {unused[0]: "COLUMN"}), ".")
    encoders = {}
    for name in dict.fromkeys([*schema.encoders, *schema.contents, *sorted(named)]):
        old, exported = stored[name].encoder if name in stored else None, schema.encoders.get(name)
        if name in stored and exported and not (old and _makes_the_same(old, exported)):
            raise _mixed(source, name, old, exported)
        content = schema.contents[name][1] if name in schema.contents else None
        encoders[name] = new = _wanted(name, content, old or exported, asked)
        may_differ = name in asked.models or name in asked.known  # which attaches it to vectors that had none
        if old and stored[name].unchecked and name in asked.models:
            encoders[name] = (
                new if new == old and not isinstance(asked.models[name], Own) else _wanted(name, content, None, asked)
            )
        elif (old or exported or (name in stored and not may_differ)) and new != (old or exported):
            raise _mixed(source, name, old or exported, new)
    return encoders


def _wanted(name: str, content: Content | None, old: Encoder | None, asked: EncoderOptions) -> Encoder:
    model = asked.models.get(name) or (old.name if old else asked.known.get(name))
    if not (model := model or (content and DEFAULT_ENCODERS[content])):
        raise InputError(f"The modality {name!r} has a prefix and no model. Name one with ", Option("encoder"), ".")
    content = content or (old.content if old else embeddings.content_for(name, model))
    if content == "pictures" and name in asked.document_prefixes:
        raise InputError(f"The modality {name!r} holds pictures, so it takes no ", Option("document_prefix"), ".")
    title = old.name if old and name not in asked.models else embeddings.name_of(model)
    # A function is recognised by its vectors, whatever it is called.
    same = old and (old.name == title or (old.name.startswith(OWN) and isinstance(model, Own)))
    new = old._replace(content=content) if old and same else Encoder(content, title, "", RECIPE)
    return new._replace(
        query_prefix=asked.query_prefixes.get(name, new.query_prefix),
        document_prefix=asked.document_prefixes.get(name, new.document_prefix),
    )


def _makes_the_same(old: Encoder, exported: Encoder) -> bool:
    if old._replace(recipe=exported.recipe, takes_words=exported.takes_words) != exported:
        return False
    if old.recipe == exported.recipe:
        return True
    model = embeddings.load(old._replace(recipe=min(old.recipe, exported.recipe)))
    model.encode([model.sample(old.content)])
    return model.flaw is None


def _mixed(source: str, name: str, old: Encoder | None, new: Encoder) -> InputError:
    problem = f"{source}: the modality {name!r} holds {_made_by(old)}, so it cannot take {_made_by(new)}. "
    attach = Message("If a model made them, name it with ", Option("encoder", {name: "MODEL"}), ". ")
    other = Option("modality", {"NAME": "COLUMN"})
    return InputError(
        problem, "" if old else attach, "Move it to that model with reembed, or use another name with ", other, "."
    )


def _made_by(encoder: Encoder | None) -> str:
    if encoder is None:
        return "vectors that were given ready-made"
    text = f"{encoder.content} encoded by {encoder.name}" + f" at revision {encoder.revision}" * bool(encoder.revision)
    if prefixes := [prefix for prefix in (encoder.query_prefix, encoder.document_prefix) if prefix is not None]:
        text += f" with the prefixes {' and '.join(map(repr, prefixes))}"
    return text + f" in the way of hashdb 0.{encoder.recipe}" * (encoder.recipe < RECIPE)
