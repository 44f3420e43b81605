"""The commands that find items, or ask what their labels can tell."""

from pathlib import Path
from typing import Any

import click

import hashdb
from hashdb.schema import PICTURE_SUFFIXES, Words, normalize_label
from hashdb.settings import DEFAULT_CLASSES, DEFAULT_ITEMS, DEFAULT_K, DEFAULT_RADIUS

from . import options, output
from .options import Connect, command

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
@click.option("--modality", metavar="NAME", help="Whose vectors --id or --like goes by.  [default: the item's first]")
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
def query(connect: Connect, form: str, modality: str | None, **asked: Any) -> None:
    """Find the items nearest to a vector, a picture, words, or a stored item."""
    given = _queries(asked)
    if (len(given) + bool(asked["id"]) or bool(asked["like"] or asked["keywords"] is not None)) != 1:
        raise click.ClickException(
            "Give exactly one of --image, --text, --vector NAME=FILE and --id, or --like or --keywords."
        )
    if given and modality is not None:
        raise click.ClickException(f"--{given[0][0]} names the modality, so leave out --modality.")
    store, encoding = connect(read_only=True), asked.pop("encoding")
    modality, value = _resolved(store, *given[0], encoding, words_find_pictures=True) if given else (modality, None)
    asked |= {"label": asked["label"] or None, "id": asked["id"] or None}
    hits = store.search(modality, value, **asked)
    if asked["explain"]:
        return output.show_record(hits, form)
    if len(asked["label"] or ()) > bool(len(hits)):  # with one label, a hit shows that it is known
        _note_unknown(store, asked["label"])
    output.show(hits, form)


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
    output.show(connect(read_only=True).get(ids, **asked), form)


@command("--image feat.npy")
@query_options
@click.option("-k", metavar="N", type=int, default=DEFAULT_CLASSES, help="The most labels for each query.")
@options.format_option
def classify(connect: Connect, encoding: str, k: int, form: str, **asked: Any) -> None:
    """Give the likeliest labels of a vector, a picture or words, and say how novel it is."""
    if len(given := _queries(asked)) != 1:
        raise click.ClickException("Give exactly one of --image, --text and --vector NAME=FILE.")
    store = connect(read_only=True)
    output.show(store.classify(*_resolved(store, *given[0], encoding), k), form)


@command("--radius 0.01")
@by_modality
@click.option("--radius", metavar="D", type=float, default=DEFAULT_RADIUS, help="The largest 1 - cosine.")
@options.format_option
def duplicates(connect: Connect, modality: str | None, radius: float, form: str) -> None:
    """List the pairs of items whose vectors are nearly the same, whatever their labels."""
    store = connect(read_only=True)
    output.show(store.duplicates(_modality(store, modality), radius), form)


@command("--modality image -k 20")
@by_modality
@most_items
@options.format_option
def audit(connect: Connect, modality: str | None, k: int, form: str) -> None:
    """List the labels that look wrong, the worst first."""
    store = connect(read_only=True)
    output.show(store.audit(_modality(store, modality), k), form)


@command("--format csv")
@by_modality
@most_items
@options.format_option
def suggest(connect: Connect, modality: str | None, k: int, form: str) -> None:
    """List the unlabelled items most worth labelling."""
    store = connect(read_only=True)
    output.show(store.suggest(_modality(store, modality), k), form)


def _modality(store: "hashdb.Store", modality: str | None) -> str:
    names = [modality] if modality else list(store.searcher.catalog().modalities)
    if len(names) > 1:
        raise click.ClickException(f"This store has several modalities, so give --modality one of {', '.join(names)}.")
    return names[0]


def _queries(asked: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Takes the queries out of the options. Each is its option, the modality that it names, and its argument."""
    given = [(name, name, value) for name in ("image", "text") if (value := asked.pop(name)) is not None]
    return given + [("vector", name, value) for name, value in asked.pop("vector").items()]


def _resolved(
    store: "hashdb.Store", option: str, modality: str, argument: str, encoding: str, words_find_pictures: bool = False
) -> tuple[str, Any]:
    """The modality and the query, as the library takes them."""
    value: Any = Path(argument)
    # The usual query, a .npy file, is spared the import of the other readers.
    if not argument.lower().endswith(".npy" if option == "text" else (".npy", *PICTURE_SUFFIXES)):
        from hashdb.io.query_files import from_argument

        opened = from_argument(argument, click.open_file("-", "rb"), encoding)
        value = click.get_current_context().with_resource(opened)
    modalities = store.searcher.catalog().modalities
    first, pictures = next(iter(modalities)), [name for name, own in modalities.items() if own.has_pictures]
    if option == "image" and len(modalities) == 1 and first not in ("image", "text"):
        click.echo(f"This store has no modality 'image', so its only one, {first!r}, was searched.", err=True)
        return first, value
    if words_find_pictures and option == "text" and isinstance(value, str) and "text" not in modalities:
        return (pictures[0], Words(value)) if len(pictures) == 1 else (modality, value)
    return modality, value
