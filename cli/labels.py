"""The commands that ask what the labels can tell."""

import click

import hashdb
from hashdb.settings import DEFAULT_CLASSES, DEFAULT_ITEMS, DEFAULT_RADIUS

from . import output, queries
from .options import Connect, format_option, with_store

modality_option = click.option("--modality", metavar="NAME", help="Whose vectors to go by.  [default: the only one]")
items_option = click.option(
    "-k", metavar="N", type=int, default=DEFAULT_ITEMS, show_default=True, help="The most items to show."
)


def _modality(store: "hashdb.Store", modality: str | None) -> str:
    names = [modality] if modality else list(store.info()["modalities"])
    if len(names) > 1:
        raise click.ClickException(f"This store has several modalities, so give --modality one of {', '.join(names)}.")
    return names[0]


@click.command()
@queries.query_options
@click.option(
    "-k", metavar="N", type=int, default=DEFAULT_CLASSES, show_default=True, help="The most labels for each query."
)
@format_option
@with_store
def classify(
    connect: Connect, image: str | None, text: str | None, vector: dict[str, str], encoding: str, k: int, form: str
) -> None:
    """Give the likeliest labels of a vector, a picture or words, and say how novel it is.

    \b
    Example:
      hashdb classify --image feat.npy
    """
    given = queries.given(image, text, vector)
    if len(given) != 1:
        raise click.ClickException("Give exactly one of --image, --text and --vector NAME=FILE.")
    [(modality, argument)] = given
    with queries.opened(argument, encoding) as value, connect(read_only=True) as store:
        found = queries.in_modality(store, modality, image is not None, lambda name: store.classify(name, value, k))
    output.show(found, form)


@click.command()
@modality_option
@click.option(
    "--radius", metavar="D", type=float, default=DEFAULT_RADIUS, show_default=True, help="The largest 1 - cosine."
)
@format_option
@with_store
def duplicates(connect: Connect, modality: str | None, radius: float, form: str) -> None:
    """List the pairs of items whose vectors are nearly the same, whatever their labels.

    \b
    Example:
      hashdb duplicates --radius 0.01
    """
    with connect(read_only=True) as store:
        output.show(store.duplicates(_modality(store, modality), radius), form)


@click.command()
@modality_option
@items_option
@format_option
@with_store
def audit(connect: Connect, modality: str | None, k: int, form: str) -> None:
    """List the labels that look wrong, the worst first.

    \b
    Example:
      hashdb audit --modality image -k 20
    """
    with connect(read_only=True) as store:
        output.show(store.audit(_modality(store, modality), k), form)


@click.command()
@modality_option
@items_option
@format_option
@with_store
def suggest(connect: Connect, modality: str | None, k: int, form: str) -> None:
    """List the unlabelled items most worth labelling.

    \b
    Example:
      hashdb suggest --format csv
    """
    with connect(read_only=True) as store:
        output.show(store.suggest(_modality(store, modality), k), form)


COMMANDS = (classify, duplicates, audit, suggest)
