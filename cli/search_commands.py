"""The commands that find items, or ask what their labels can tell."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import click

import hashdb
from hashdb.schema import PICTURE_SUFFIXES, Words, normalize_label
from hashdb.settings import DEFAULT_CLASSES, DEFAULT_ITEMS, DEFAULT_K, DEFAULT_RADIUS

from . import options, output
from .options import Connect, command

T = TypeVar("T")

query_options = options.stacked(
    click.option("--image", metavar="FILE", help="A file of vectors, a JSON list, a picture, or - for standard input."),
    click.option("--text", metavar="WORDS|FILE", help="Words, a .txt file of them, or vectors as for --image."),
    options.pairs_option("--vector", "NAME=FILE", "As --image or --text, for a modality of any name."),
    options.encoding_option,
)
columns_option = click.option(
    "--columns",
    metavar="NAME",
    multiple=True,
    default=["*"],
    show_default=False,
    help="Show labels, round, metadata or a modality. Repeat it for each.  [default: all but vectors]",
)
by_modality = click.option("--modality", metavar="NAME", help="Whose vectors to go by.  [default: the only one]")
most_items = click.option("-k", metavar="N", type=int, default=DEFAULT_ITEMS, help="The most items to show.")


@command('--image feat.npy -k 5 --where "year > 2015"')
@query_options
@click.option("--id", metavar="ID", multiple=True, help="More like this stored item; if repeated, like each of them.")
@click.option("--like", metavar="ID", multiple=True, help="An example of what to find. Repeat it for each.")
@click.option("--unlike", metavar="ID", multiple=True, help="An example of what to steer away from.")
@click.option("--keywords", metavar="WORDS", help="Rank the text in the metadata by BM25, alone or fused with a query.")
@click.option("-k", metavar="N", type=int, default=DEFAULT_K, help="The most rows for each query.")
@click.option("--offset", metavar="N", type=int, default=0, help="Pass over this many hits of each query.")
@click.option("--group-by", metavar="COLUMN", help="Give the k best of this column's values, each with its best hits.")
@click.option("--group-size", metavar="N", type=int, default=1, help="The most hits of each group.")
@click.option("--last-k", metavar="K", type=int, help="How many versions to sum over.  [default: the method's]")
@options.where_options
@click.option(
    "--label", metavar="NAME", multiple=True, help="Only items with this label; if repeated, with any of them."
)
@click.option("--radius", metavar="D", type=float, help="Only items at most this far away.")
@click.option("--as-of", metavar="ROUND", type=int, help="Search the items and labels of that round.")
@options.rank_option(
    "Compare the learned codes (hamming, soft), the vectors (cosine, l2, dot), or the vectors and labels (blend).  "
    "[default: the store's]"
)
@click.option(
    "--effort",
    metavar="X",
    type=float,
    default=1.0,
    help="When comparing vectors, more effort misses fewer neighbours.",
)
@click.option("--exact", is_flag=True, help="When comparing vectors, miss none, and give true distances.")
@click.option(
    "--label-weight",
    metavar="W",
    type=float,
    help="With blend: how much the class counts.  [default: the store's]",
)
@click.option("--rerank", metavar="N", type=int, help="Re-order the N nearest codes by cosine on the kept features.")
@click.option("--explain", is_flag=True, help="Show the search's plan and what it read, in place of its hits.")
@columns_option
@options.format_option
def query(
    connect: Connect, image: str | None, text: str | None, vector: dict[str, str], form: str, **asked: Any
) -> None:
    """Find the items nearest to a vector, a picture, words, or a stored item."""
    given = _queries(image, text, vector)
    if (len(given) + bool(asked["id"]) or bool(asked["like"] or asked["keywords"] is not None)) != 1:
        raise click.ClickException(
            "Give exactly one of --image, --text, --vector NAME=FILE and --id, or --like or --keywords."
        )
    modality, value = given[0] if given else (None, None)
    asked |= {"label": asked["label"] or None, "id": asked["id"] or None}
    with _opened(value, asked.pop("encoding"), text is not None) as value, connect(read_only=True) as store:
        if text is not None and isinstance(value, str) and (pictures := _pictures_for_words(store)):
            modality, value = pictures, Words(value)
        hits = _in_modality(store, modality, image is not None, lambda name: store.search(name, value, **asked))
        if asked["explain"]:
            return output.show_record(hits, form)
        if len(asked["label"] or ()) > bool(len(hits)):  # with one label, a hit shows that it is known
            _note_unknown(store, asked["label"])
    output.show(hits, form)


def _pictures_for_words(store: "hashdb.Store") -> str | None:
    """In a store without a modality called text, the pictures that words can find."""
    modalities = store.info()["modalities"]
    names = [name for name, own in modalities.items() if own.get("content") == "pictures"]
    return None if "text" in modalities or len(names) != 1 else names[0]


def _note_unknown(store: "hashdb.Store", labels: tuple[str, ...]) -> None:
    from difflib import get_close_matches

    known = store.sql("SELECT DISTINCT label FROM hashdb_labels ORDER BY label")[0].to_pylist()
    by_case = {name.casefold(): name for name in known}
    for label in labels:
        if normalize_label(label) not in known:
            nearest = [repr(by_case[name]) for name in get_close_matches(label.casefold(), by_case, cutoff=0)]
            others = f"The nearest are {', '.join(nearest)}." if nearest else "It has no labels."
            click.echo(f"This store has no label {label!r}. {others}", err=True)


@command("17 42 --format json")
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@columns_option
@options.missing_option
@options.format_option
def get(connect: Connect, ids: tuple[str, ...], form: str, **asked: Any) -> None:
    """Show items by their ids, in the order given."""
    with connect(read_only=True) as store:
        output.show(store.get(ids, **asked), form)


@command("--image feat.npy")
@query_options
@click.option("-k", metavar="N", type=int, default=DEFAULT_CLASSES, help="The most labels for each query.")
@options.format_option
def classify(
    connect: Connect, image: str | None, text: str | None, vector: dict[str, str], encoding: str, k: int, form: str
) -> None:
    """Give the likeliest labels of a vector, a picture or words, and say how novel it is."""
    given = _queries(image, text, vector)
    if len(given) != 1:
        raise click.ClickException("Give exactly one of --image, --text and --vector NAME=FILE.")
    [(modality, argument)] = given
    with _opened(argument, encoding, text is not None) as value, connect(read_only=True) as store:
        found = _in_modality(store, modality, image is not None, lambda name: store.classify(name, value, k))
    output.show(found, form)


@command("--radius 0.01")
@by_modality
@click.option("--radius", metavar="D", type=float, default=DEFAULT_RADIUS, help="The largest 1 - cosine.")
@options.format_option
def duplicates(connect: Connect, modality: str | None, radius: float, form: str) -> None:
    """List the pairs of items whose vectors are nearly the same, whatever their labels."""
    with connect(read_only=True) as store:
        output.show(store.duplicates(_modality(store, modality), radius), form)


@command("--modality image -k 20")
@by_modality
@most_items
@options.format_option
def audit(connect: Connect, modality: str | None, k: int, form: str) -> None:
    """List the labels that look wrong, the worst first."""
    with connect(read_only=True) as store:
        output.show(store.audit(_modality(store, modality), k), form)


@command("--format csv")
@by_modality
@most_items
@options.format_option
def suggest(connect: Connect, modality: str | None, k: int, form: str) -> None:
    """List the unlabelled items most worth labelling."""
    with connect(read_only=True) as store:
        output.show(store.suggest(_modality(store, modality), k), form)


def _modality(store: "hashdb.Store", modality: str | None) -> str:
    names = [modality] if modality else list(store.info()["modalities"])
    if len(names) > 1:
        raise click.ClickException(f"This store has several modalities, so give --modality one of {', '.join(names)}.")
    return names[0]


def _queries(image: str | None, text: str | None, vector: dict[str, str]) -> list[tuple[str, str]]:
    """Each modality that was named, and its argument."""
    return [(name, value) for name, value in (("image", image), ("text", text), *vector.items()) if value is not None]


def _opened(value: str | None, encoding: str, is_text: bool) -> AbstractContextManager[Any]:
    """The usual query, a .npy file, is spared the import of the other readers."""
    if value is None or value.lower().endswith(".npy" if is_text else (".npy", *PICTURE_SUFFIXES)):
        return nullcontext(value and Path(value))
    from hashdb.io.query_files import from_argument

    return from_argument(value, click.open_file("-", "rb"), encoding)


def _in_modality(store: "hashdb.Store", modality: Any, by_image: bool, ask: Callable[[Any], T]) -> T:
    """`--image` also reaches a store's only modality, if that has a name such as `embedding`."""
    try:
        return ask(modality)
    except hashdb.InputError:
        names = list(store.info()["modalities"])
        if not by_image or len(names) > 1 or names[0] in ("image", "text"):
            raise
    answer = ask(names[0])
    click.echo(f"This store has no modality 'image', so its only one, {names[0]!r}, was searched.", err=True)
    return answer
