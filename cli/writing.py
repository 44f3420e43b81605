"""The commands that change a store, or make one."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import click

import hashdb
from hashdb.landing import Landing, landing
from hashdb.settings import OnConflict

from .options import (
    OWN_PROCESS,
    Connect,
    column_options,
    encoder_options,
    modality_option,
    train_option,
    with_settings,
    with_store,
)


@click.command()
@click.argument("chunks", metavar="[FILE|FOLDER]...", nargs=-1, type=click.Path())
@click.option("--sql", metavar="SELECT", help="Take the rows from a query over the store's own database.")
@with_settings
@train_option
@click.option(
    "--on-conflict",
    type=click.Choice(get_args(OnConflict)),
    default="error",
    show_default=True,
    help="What to do with an id that is repeated or already stored.",
)
@column_options
@modality_option
@encoder_options
@with_store
def ingest(
    connect: Connect, chunks: tuple[str, ...], sql: str | None, settings: dict[str, Any], **options: Any
) -> None:
    """Add each file, or folder of pictures, as a round. The first round creates the store and fixes its settings.

    \b
    Example:
      hashdb ingest monday.parquet tuesday.parquet
      hashdb ingest --sql "SELECT sku AS id, category AS label, image FROM products"
    """
    if bool(chunks) == (sql is not None):
        raise click.ClickException("Give either files or --sql, and not both.")
    # A mistyped name must not be found only after the files before it have gone in.
    if missing := [chunk for chunk in chunks if not Path(chunk).exists()]:
        raise click.ClickException(f"There is no file {missing[0]}.")
    done = 0
    try:
        with connect(**settings) as store:
            for chunk in chunks or [None]:
                with _change(last=done + 1 >= len(chunks)) as landed:
                    report = store.ingest(chunk, sql=sql, **options)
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


@click.command()
@click.argument("file")
@train_option
@column_options
@with_store
def update(connect: Connect, file: str, **options: Any) -> None:
    """Set the metadata and labels that FILE has columns for, on the items whose ids it lists.

    \b
    Example:
      hashdb update corrections.csv
    """
    with connect() as store, _change():
        report = store.update(file, **options)
        click.echo(f"Updated {_counted(report.updated, 'item', 'items')}, {report.replaced:,} with new labels.")
        _show(report)


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@with_store
def delete(connect: Connect, ids: tuple[str, ...]) -> None:
    """Delete items, with their features and metadata. If any id is unknown, none is deleted.

    \b
    Example:
      hashdb delete 17 42
    """
    with connect() as store, _change():
        click.echo(f"Deleted {_counted(store.delete(ids), 'item', 'items')}.")


@click.command()
@click.argument("new", metavar="NEW.duckdb")
@with_settings
@with_store
def rebuild(connect: Connect, new: str, settings: dict[str, Any]) -> None:
    """Train a new store afresh from the kept features, with this one's settings unless others are given.

    \b
    Example:
      hashdb rebuild better.duckdb --bits 256
    """
    with connect(read_only=True) as store, _change():
        _show(store.rebuild(new, **settings))


@contextmanager
def _change(last: bool = True) -> Iterator[Landing]:
    """A change and the telling of it. After a command's last, Ctrl-C could only spoil the exit status."""
    with landing(around_call=True) as landed:
        try:
            yield landed
        finally:
            if last and landed.committed and click.get_current_context().obj is OWN_PROCESS:
                signal.signal(signal.SIGINT, signal.SIG_IGN)


def _show(report: hashdb.Report) -> None:
    if report.round is None:
        return
    classes = _counted(len(report.new_classes), "new class", "new classes")
    if report.new_classes:
        classes += f" ({', '.join(map(repr, report.new_classes[:5]))}{', ...' * (len(report.new_classes) > 5)})"
    parts = [f"{_counted(report.rows, 'row', 'rows')} from {report.source}", classes]
    parts += [
        f"{count:,} {what}" for count, what in ((report.skipped, "skipped"), (report.replaced, "replaced")) if count
    ]
    parts.append(f"trained in {report.train_seconds:.2f} s" if report.trained else "not trained")
    click.echo(f"Round {report.round}: {', '.join(parts)}.")


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


COMMANDS = (ingest, update, delete, rebuild)
