"""The commands that leave the store as it is, and `sql`."""

from typing import Any, get_args

import click

import hashdb
from hashdb.errors import NoStoreError
from hashdb.schema import Words, normalize_label
from hashdb.settings import DEFAULT_K, Rank

from . import output, queries
from .options import Connect, format_option, missing_option, parameters_option, where_option, with_store

columns_option = click.option(
    "--columns",
    metavar="NAME",
    multiple=True,
    default=["*"],
    help="Show labels, round, metadata or a modality. Repeat it for each.  [default: all but vectors]",
)


@click.command()
@queries.query_options
@click.option("--id", metavar="ID", multiple=True, help="More like this stored item; if repeated, like each of them.")
@click.option("--keywords", metavar="WORDS", help="Rank the text in the metadata by BM25, alone or fused with a query.")
@click.option("-k", metavar="N", type=int, default=DEFAULT_K, show_default=True, help="The most rows for each query.")
@click.option("--offset", metavar="N", type=int, default=0, help="Pass over this many hits of each query.")
@click.option("--last-k", metavar="K", type=int, help="How many versions to sum over.  [default: the method's]")
@where_option
@parameters_option
@click.option(
    "--label", metavar="NAME", multiple=True, help="Only items with this label; if repeated, with any of them."
)
@click.option("--radius", metavar="D", type=float, help="Only items at most this far away.")
@click.option("--as-of", metavar="ROUND", type=int, help="Search that round's items with that round's versions.")
@click.option(
    "--rank",
    type=click.Choice(get_args(Rank)),
    default="hamming",
    show_default=True,
    help="hamming and soft compare the learned codes, cosine the vectors, and blend the vectors and the classes.",
)
@click.option(
    "--effort",
    metavar="X",
    type=float,
    default=1.0,
    show_default=True,
    help="With cosine or blend: more misses fewer neighbours.",
)
@click.option("--exact", is_flag=True, help="With cosine or blend: miss none, and give true distances.")
@click.option(
    "--label-weight",
    metavar="W",
    type=float,
    help="With blend: how much the class counts.  [default: 0.1, or 5 with several labels an item]",
)
@click.option("--rerank", metavar="N", type=int, help="Re-order the N nearest codes by cosine on the kept features.")
@columns_option
@format_option
@with_store
def query(
    connect: Connect, image: str | None, text: str | None, vector: dict[str, str], form: str, **options: Any
) -> None:
    """Find the items nearest to a vector, a picture, words, or a stored item.

    \b
    Example:
      hashdb query --image feat.npy -k 5 --where "year > 2015"
    """
    given = queries.given(image, text, vector)
    if (len(given) + bool(options["id"]) or options["keywords"] is not None) != 1:
        raise click.ClickException("Give exactly one of --image, --text, --vector NAME=FILE and --id, or --keywords.")
    modality, value = given[0] if given else (None, None)
    options |= {"label": options["label"] or None, "id": options["id"] or None}
    with queries.opened(value, options.pop("encoding")) as value, connect(read_only=True) as store:
        are_words = text is not None and isinstance(value, str) and not value.lower().endswith(".npy")
        if are_words and (pictures := _pictures_for_words(store)):
            modality, value = pictures, Words(value)
            options |= _rank_for_words(store, options)
        hits = queries.in_modality(
            store, modality, image is not None, lambda name: store.search(name, value, **options)
        )
        if len(options["label"] or ()) > bool(len(hits)):  # with one label, a hit shows that it is known
            _note_unknown(store, options["label"])
    output.show(hits, form)


def _pictures_for_words(store: "hashdb.Store") -> str | None:
    """In a store without a modality called text, the pictures that words can find."""
    modalities = store.info()["modalities"]
    names = [name for name, own in modalities.items() if own.get("content") == "pictures"]
    return None if "text" in modalities or len(names) != 1 else names[0]


def _rank_for_words(store: "hashdb.Store", options: dict[str, Any]) -> dict[str, Any]:
    """Cosine, since the codes were learned from pictures; unless the options ask for the codes."""
    is_named = click.get_current_context().get_parameter_source("rank") != click.core.ParameterSource.DEFAULT
    by_codes = is_named or options["rerank"] or options["last_k"] or not store.info()["keep_features"]
    return {} if by_codes else {"rank": "cosine"}


def _note_unknown(store: "hashdb.Store", labels: tuple[str, ...]) -> None:
    from difflib import get_close_matches

    known = store.sql("SELECT label FROM hashdb_classes ORDER BY label")[0].to_pylist()
    by_case = {name.casefold(): name for name in known}
    for label in labels:
        if normalize_label(label) not in known:
            nearest = [repr(by_case[name]) for name in get_close_matches(label.casefold(), by_case, cutoff=0)]
            others = f"The nearest are {', '.join(nearest)}." if nearest else "It has no labels."
            click.echo(f"This store has no label {label!r}. {others}", err=True)


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@columns_option
@missing_option
@format_option
@with_store
def get(connect: Connect, ids: tuple[str, ...], form: str, **options: Any) -> None:
    """Show items by their ids, in the order given.

    \b
    Example:
      hashdb get 17 42 --format json
    """
    with connect(read_only=True) as store:
        output.show(store.get(ids, **options), form)


@click.command()
@click.argument("statement")
@format_option
@with_store
def sql(connect: Connect, statement: str, form: str) -> None:
    """Run SQL on the store's database.

    \b
    Example:
      hashdb sql "SELECT label, count(*) FROM hashdb_labels GROUP BY label"
    """
    with connect() as store:
        output.show(store.sql(statement), form)


@click.command()
@format_option
@with_store
def info(connect: Connect, form: str) -> None:
    """Show the store's counts, modalities and settings, the file's collections, and the scan kernel in use.

    \b
    Example:
      hashdb info --db shop.duckdb
    """
    try:
        with connect(read_only=True) as store:
            output.show_record(store.info(), form)
    except NoStoreError as error:
        given = click.get_current_context().params
        if given["collection"] or not error.collections:
            raise
        output.show_record({"store": given["db"], "collections": error.collections}, form)


@click.command()
@format_option
@with_store
def rounds(connect: Connect, form: str) -> None:
    """List the rounds, each with the previous version's score on its rows.

    \b
    Example:
      hashdb rounds --format csv
    """
    with connect(read_only=True) as store:
        output.show(store.rounds(), form)


@click.command()
@with_store
def verify(connect: Connect) -> None:
    """Check each round's codes and version against their checksums, and the tables against each other.

    \b
    Example:
      hashdb verify --db backup.duckdb
    """
    with connect(read_only=True) as store:
        store.verify()
    click.echo("OK: the checksums hold and the tables agree.")


@click.command()
@click.argument("folder")
@with_store
def export(connect: Connect, folder: str) -> None:
    """Write the items and their codes to FOLDER, as one Parquet file a round.

    \b
    Example:
      hashdb export backup/
    """
    with connect(read_only=True) as store:
        for path in store.export(folder):
            click.echo(path)


COMMANDS = (query, get, sql, info, rounds, verify, export)
