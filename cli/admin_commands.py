"""The commands that inspect, copy or serve a whole store, and the one that measures the methods without a store."""

from pathlib import Path
from typing import Any

import click

import hashdb
from hashdb.errors import NoStoreError, missing_extra
from hashdb.settings import METHODS, Rank

from . import options, output
from .options import Connect, command


@command('"SELECT label, count(*) FROM hashdb_labels GROUP BY label"')
@click.argument("statement")
@options.format_option
def sql(connect: Connect, statement: str, form: str) -> None:
    """Run SQL on the store's database."""
    output.show(connect().sql(statement), form)


@command("--db shop.duckdb")
@options.format_option
def info(connect: Connect, form: str) -> None:
    """Show the store's counts, modalities and settings, the file's collections, and the scan kernel in use."""
    try:
        output.show_record(connect(read_only=True).info(), form)
    except NoStoreError as error:
        given = click.get_current_context().params
        if given["collection"] or not error.collections:
            raise
        output.show_record({"store": given["db"], "collections": error.collections}, form)


@command("--format csv")
@options.format_option
def rounds(connect: Connect, form: str) -> None:
    """List the rounds, each with the previous version's score on its rows."""
    output.show(connect(read_only=True).rounds(), form)


@command("--db backup.duckdb")
def verify(connect: Connect) -> None:
    """Check each round's codes and version against their checksums, and the tables against each other."""
    connect(read_only=True).verify()
    click.echo("OK: the checksums hold and the tables agree.")


@command("backup/")
@click.argument("folder")
def export(connect: Connect, folder: str) -> None:
    """Write the items and their codes to FOLDER, as one Parquet file a round."""
    for path in connect(read_only=True).export(folder):
        click.echo(path)


@command()
def compact(connect: Connect) -> None:
    """Write the file anew, which gives back the space of deleted items and erases their data."""
    file = Path((store := connect()).info()["store"]).expanduser()
    before = file.stat().st_size
    store.compact()
    click.echo(f"Compacted {file} from {before / 1e6:,.1f} MB to {file.stat().st_size / 1e6:,.1f} MB.")


@command("friday.duckdb")
@click.argument("copy", metavar="COPY.duckdb")
def backup(connect: Connect, copy: str) -> None:
    """Write a verified copy of the whole file, while others go on using it."""
    click.echo(f"Wrote and verified {connect(read_only=True).backup(copy)}.")


@command("--db photos.duckdb --port 8080")
@click.option("--host", metavar="ADDRESS", default="127.0.0.1", help="Any but loopback needs a token.")
@click.option("--port", metavar="N", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@click.option("--writable", is_flag=True, help="Let requests write, and train on added rows.")
@click.option(
    "--token", metavar="SECRET", envvar="HASHDB_TOKEN", show_envvar=True, help="Require this bearer token of requests."
)
@click.option(
    "--allow-host",
    metavar="NAME",
    multiple=True,
    help="Also answer to this host name, as behind a proxy. Needs a token.",
)
def serve(
    connect: Connect, host: str, port: int, writable: bool, token: str | None, allow_host: tuple[str, ...]
) -> None:
    """Serve a search page and an HTTP API."""
    try:
        from hashdb.server import access, service
    except ModuleNotFoundError as error:
        raise missing_extra("server", "hashdb serve", error) from error

    allowed = access.Access(token, ("localhost", host, *allow_host))
    if token is None and (outside := [name for name in allowed.names if not access.is_loopback(name)]):
        raise click.ClickException(
            f"Other machines may reach {outside[0]!r}, so it needs a token. Set HASHDB_TOKEN, or pass --token."
        )
    store = connect(read_only=not writable, hold=True)
    told = f"Serving {store.info()['store']} ({'writable' if writable else 'read-only'}) at "
    service.serve(store, allowed, writable, host, port, lambda url: click.echo(f"{told}{url} until Ctrl-C.", err=True))


@command(
    "monday.parquet tuesday.parquet",
    "--db shop.duckdb",
    "chunk-*.parquet --method codebook --method oh-els --bits 32 --bits 64 --plot curves.png",
)
@click.argument("files", metavar="[FILE]...", nargs=-1, type=click.Path())
@click.option(
    "--method",
    type=click.Choice(METHODS),
    multiple=True,
    default=METHODS[:1],
    help="A learner. Repeat it to compare several.",
)
@click.option("--bits", metavar="N", type=int, multiple=True, help="A code length. Repeat it to compare several.")
@options.detail_bits_option
@click.option("--seed", metavar="N", type=int, help="Fixes every random choice, the held-out rows too.")
@options.set_option
@click.option("--holdout", metavar="SHARE", type=float, help="The share of each file to ask with.  [default: 0.1]")
@click.option(
    "--queries",
    metavar="FILE",
    type=click.Path(),
    multiple=True,
    help="Labelled queries instead: one file for all rounds, or repeated, one for each.",
)
@click.option("--last-k", metavar="K", type=int, help="How many versions a query sums over.  [default: the method's]")
@options.choice_option("--rank", Rank, "Score this rank too.")
@click.option("--plot", metavar="FILE", type=click.Path(), help="Draw the curves by round, as .png, .svg or .pdf.")
@options.chunk_options
@options.format_option
def evaluate(
    connect: Connect, files: tuple[str, ...], queries: tuple[str, ...], own: dict[str, Any], form: str, **asked: Any
) -> None:
    """Replay labelled files as rounds, and score the methods. Without files, say whether a rebuild is worth it."""
    threads = click.get_current_context().params["threads"]
    table = hashdb.evaluate(files or connect(read_only=True), queries=queries or None, threads=threads, **asked, **own)
    rows = [list(row.values()) for row in table.to_pylist()]
    if form == "table":
        rows = [[round(cell, 3) if isinstance(cell, float) else cell for cell in row] for row in rows]
    output.show_rows(table.column_names, rows, form)
    click.echo(table.schema.metadata[b"verdict"].decode(), err=True)
