"""The commands that ask what the labels can tell."""

import click

import hashdb
from hashdb.settings import DEFAULT_CLASSES, DEFAULT_ITEMS, DEFAULT_RADIUS

from . import output
from .options import Connect, format_option, pairs, stacked, with_store

modality_choice = stacked(
    click.argument("named", metavar="[MODALITY]", required=False),
    click.option("--modality", metavar="NAME", help="The same as MODALITY.  [default: the store's only one]"),
)
items_option = click.option(
    "-k", metavar="N", type=int, default=DEFAULT_ITEMS, show_default=True, help="The most items to show."
)


def _modality(store: "hashdb.Store", named: str | None, modality: str | None) -> str:
    if named and modality and named != modality:
        raise click.ClickException(f"Name one modality, not both {named!r} and {modality!r}.")
    names = [given] if (given := named or modality) else list(store.info()["modalities"])
    if len(names) > 1:
        raise click.ClickException(f"This store has several modalities, so name one of {', '.join(names)}.")
    return names[0]


@click.command()
@click.option("--image", metavar="FILE", help="A .npy file, or a picture. A 2-D array is a batch of queries.")
@click.option("--text", metavar="WORDS|FILE", help="A .npy file, or words.")
@click.option(
    "--vector", metavar="NAME=FILE", multiple=True, callback=pairs, help="The same, for a modality of any name."
)
@click.option(
    "-k", metavar="N", type=int, default=DEFAULT_CLASSES, show_default=True, help="The most labels for each query."
)
@format_option
@with_store
def classify(connect: Connect, image: str | None, text: str | None, vector: dict[str, str], k: int, form: str) -> None:
    """Give the likeliest labels of a vector, a picture or words, and say how novel it is.

    \b
    Example:
      hashdb classify --image feat.npy
    """
    given = [(name, value) for name, value in (("image", image), ("text", text), *vector.items()) if value is not None]
    if len(given) != 1:
        raise click.ClickException("Give exactly one of --image, --text and --vector NAME=FILE.")
    with connect(read_only=True) as store:
        output.show(store.classify(*given[0], k), form)


@click.command()
@modality_choice
@click.option(
    "--radius", metavar="D", type=float, default=DEFAULT_RADIUS, show_default=True, help="The largest 1 - cosine."
)
@format_option
@with_store
def duplicates(connect: Connect, named: str | None, modality: str | None, radius: float, form: str) -> None:
    """List the pairs of items whose vectors are nearly the same, whatever their labels.

    \b
    Example:
      hashdb duplicates image --radius 0.01
    """
    with connect(read_only=True) as store:
        output.show(store.duplicates(_modality(store, named, modality), radius), form)


@click.command()
@modality_choice
@items_option
@format_option
@with_store
def audit(connect: Connect, named: str | None, modality: str | None, k: int, form: str) -> None:
    """List the labels that look wrong, the worst first.

    \b
    Example:
      hashdb audit image -k 20
    """
    with connect(read_only=True) as store:
        output.show(store.audit(_modality(store, named, modality), k), form)


@click.command()
@modality_choice
@items_option
@format_option
@with_store
def suggest(connect: Connect, named: str | None, modality: str | None, k: int, form: str) -> None:
    """List the unlabelled items most worth labelling.

    \b
    Example:
      hashdb suggest image --format csv
    """
    with connect(read_only=True) as store:
        output.show(store.suggest(_modality(store, named, modality), k), form)


COMMANDS = (classify, duplicates, audit, suggest)
