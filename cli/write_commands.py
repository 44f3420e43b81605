"""The commands that change a store, or make one."""

import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import hashdb
from hashdb.interrupts import Landing, landing
from hashdb.settings import Train, TrainOrWait

from . import options, output
from .options import OWN_PROCESS, Connect, command


@command(
    "monday.parquet tuesday.parquet",
    "vectors.npy --with labels.csv --dry-run",
    '--sql "SELECT sku AS id, category AS label, image FROM products"',
)
@click.argument("chunks", metavar="[FILE|FOLDER]...", nargs=-1, type=click.Path())
@click.option("--sql", metavar="SELECT", help="Take the rows from a query over the store's own database.")
@click.option(
    "--with",
    "with_",
    metavar="FILE",
    multiple=True,
    help="Add this file's columns, row by row, such as the ids and labels of a matrix. Repeat it for each.",
)
@click.option("--dry-run", is_flag=True, help="Check each file, show how it would be read, and write nothing.")
@options.with_settings
@options.train_option(Train)
@options.on_conflict_option
@options.chunk_options
def ingest(connect: Connect, chunks: tuple[str, ...], sql: str | None, settings: dict[str, Any], **asked: Any) -> None:
    """Add each file, or folder, as a round. The first round creates the store and fixes its settings."""
    if bool(chunks) == (sql is not None):
        raise click.ClickException("Give either files or --sql, and not both.")
    # A mistyped name must not be found only after the files before it have gone in.
    if missing := [chunk for chunk in (*chunks, *asked["with_"]) if not Path(chunk).exists()]:
        raise click.ClickException(f"There is no file {missing[0]}.")
    if asked["with_"] and len(chunks) > 1:
        raise click.ClickException("--with describes the rows of one file. Ingest the files one at a time.")
    if asked["dry_run"]:
        with connect(**settings) as store:
            for chunk in chunks or [None]:
                _show_preview(store.ingest(chunk, sql=sql, **asked))
        return
    done = 0
    try:
        with connect(**settings) as store:
            for chunk in chunks or [None]:
                with _change(last=done + 1 >= len(chunks)) as landed:
                    report = store.ingest(chunk, sql=sql, **asked)
                    done += 1
                    if report.round == 1:
                        click.echo("Columns: " + ", ".join(f"{name} ({role})" for name, role in report.roles.items()))
                    _show(report)
                if landed.interrupted and chunks[done:]:
                    raise KeyboardInterrupt
    except KeyboardInterrupt:
        if not done:
            raise
        if rest := ", ".join(chunks[done:]):
            raise click.ClickException(
                f"Stopped. Ingested: {', '.join(chunks[:done])}. Not ingested: {rest}."
            ) from None


@command("new.csv", '\'{"id": 7, "label": "refund", "text": "I was charged twice"}\'')
@click.argument("rows", metavar="FILE|JSON")
@options.with_settings
@options.on_conflict_option
@options.chunk_options
def add(connect: Connect, rows: str, settings: dict[str, Any], **asked: Any) -> None:
    """Store a few rows at once, without training. They are in a file, or are a JSON object or a list of such."""
    given: Any = rows
    if rows.lstrip().startswith(("{", "[")) and not os.path.lexists(rows):
        try:
            given = json.loads(rows)
        except ValueError as error:
            raise click.ClickException(f"The rows are not a file, and not valid JSON: {error}.") from error
    with connect(**settings) as store, _change():
        report = store.add(given, **asked)
        click.echo(f"Added {_counted(report.rows, 'item', 'items')}{_some(report.ids)}.")


@command()
def train(connect: Connect) -> None:
    """Learn from the added rows that have not been trained on."""
    with connect() as store, _change():
        if (report := store.train()).round is None:
            click.echo("No rows are waiting.")
        _show(report)


@command("corrections.csv", '--where "id = 7" --set "stock=stock - 1"')
@click.argument("file", required=False)
@options.where_options
@options.pairs_option("--set", "COLUMN=SQL", "With --where: a column's new value.")
@options.missing_option
@options.train_option(TrainOrWait, "later leaves it to hashdb train.")
@click.option("--clear-blanks", is_flag=True, help="A blank cell clears the stored value, instead of leaving it.")
@options.column_options
def update(connect: Connect, file: str | None, set: dict[str, str], **asked: Any) -> None:
    """Set the metadata and labels that FILE has columns for, on the items whose ids it lists.

    Or use --where and --set.
    """
    with connect() as store, _change():
        report = store.update(file, set=set or None, **asked)
        unknown = f" Passed over {_counted(report.skipped, 'unknown id', 'unknown ids')}." * bool(report.skipped)
        click.echo(
            f"Updated {_counted(report.updated, 'item', 'items')}, {report.replaced:,} with new labels.{unknown}"
        )
        _show(replace(report, skipped=0))


@command("17 42", '--where "stock = 0"')
@click.argument("ids", metavar="[ID]...", nargs=-1)
@options.where_options
@options.missing_option
def delete(connect: Connect, ids: tuple[str, ...], **asked: Any) -> None:
    """Delete items, with their features and metadata. If any id is unknown, none is deleted."""
    with connect() as store, _change():
        click.echo(f"Deleted {_counted(store.delete(ids or None, **asked), 'item', 'items')}.")


@command("better.duckdb --bits 256")
@click.argument("new", metavar="NEW.duckdb")
@options.with_settings
def rebuild(connect: Connect, new: str, settings: dict[str, Any]) -> None:
    """Train a new store afresh from the kept features, with this one's settings unless others are given."""
    with connect(read_only=True) as store, _change():
        _show(store.rebuild(new, **settings))


@command()
def upgrade(connect: Connect) -> None:
    """Bring a store to the current format, and make its index folder if that is missing or out of date.

    Any write does both. An earlier hashdb cannot open the upgraded store.
    """
    with connect() as store, _change():
        done = "Upgraded the store." if store.upgrade() else "The store is already in the current format."
        click.echo(f"{done} Its index is {store.info()['index']['state']}.")


@contextmanager
def _change(last: bool = True) -> Iterator[Landing]:
    """A change and the telling of it. After a command's last, Ctrl-C could only spoil the exit status."""
    with landing(around_call=True) as landed:
        try:
            yield landed
        finally:
            if last and landed.committed and click.get_current_context().obj is OWN_PROCESS:
                signal.signal(signal.SIGINT, signal.SIG_IGN)


def _show_preview(report: hashdb.Report) -> None:
    if report.preview:
        rows = [(name, role, *report.preview[name]) for name, role in report.roles.items()]
        output.show_rows(["column", "role", "type", "first"], rows, "table")
        classes = _counted(len(report.new_classes), "new class", "new classes") + _some(report.new_classes, 50)
        click.echo(f"Would ingest {', '.join(_counts(report, classes))}. Nothing was written.")


def _counts(report: hashdb.Report, classes: str) -> list[str]:
    others = ((report.skipped, "skipped"), (report.replaced, "replaced"))
    rows = f"{_counted(report.rows, 'row', 'rows')} from {report.source}"
    return [rows, classes, *(f"{count:,} {what}" for count, what in others if count)]


def _show(report: hashdb.Report) -> None:
    if report.round is None:
        return
    classes = _counted(len(report.new_classes), "new class", "new classes")
    parts = _counts(report, classes + _some(report.new_classes))
    parts.append(f"trained in {report.train_seconds:.2f} s" if report.trained else "not trained")
    click.echo(f"Round {report.round}: {', '.join(parts)}.")


def _some(values: list[Any], most: int = 5) -> str:
    return f" ({', '.join(map(repr, values[:most]))}{', ...' * (len(values) > most)})" if values else ""


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"
