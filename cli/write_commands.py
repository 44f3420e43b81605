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
from .watch import repeat


@command(
    "monday.parquet tuesday.parquet",
    "vectors.npy --with labels.csv --dry-run",
    '--sql "SELECT sku AS id, category AS label, image FROM products"',
)
@click.argument("chunks", metavar="[FILE|FOLDER]...", nargs=-1, type=click.Path())
@options.source_options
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
    store, done = connect(**settings), 0
    if asked["dry_run"]:
        for chunk in chunks or [None]:
            _show_preview(store.ingest(chunk, sql=sql, **asked))
        return
    try:
        for chunk in chunks or [None]:
            with _change(last=done + 1 >= len(chunks)) as landed:
                report = store.ingest(chunk, sql=sql, **asked)
                done += 1
                _show_new_store(report)
                _show(report)
                if report.round is None and report.unchanged:
                    click.echo(f"All {report.unchanged:,} rows of {report.source} are stored as they are.")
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
    with _change():
        report = connect(**settings).add(given, **asked)
        click.echo(f"Added {_counted(report.rows, 'item', 'items')}{_some(report.ids)}.")


@command()
def train(connect: Connect) -> None:
    """Learn from the added rows that wait, and forget the items that have left."""
    with _change():
        if (report := connect().train()).round is None:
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
@options.modality_option
def update(connect: Connect, file: str | None, set: dict[str, str], **asked: Any) -> None:
    """Set the labels, metadata, words or vectors that FILE has, on the items whose ids it lists.

    Or use --where and --set.
    """
    with _change():
        report = connect().update(file, set=set or None, **asked)
        unknown = f" Passed over {_counted(report.skipped, 'unknown id', 'unknown ids')}." * bool(report.skipped)
        click.echo(f"Updated {_counted(report.updated, 'item', 'items')}, {report.replaced:,} with new codes.{unknown}")
        _show(replace(report, skipped=0))


@command("products.parquet", '--sql "FROM products WHERE shop = 3" --where "shop = 3"', "--watch")
@click.argument("source", metavar="[FILE|FOLDER]", required=False, type=click.Path())
@options.source_options
@options.where_options
@click.option(
    "--force",
    is_flag=True,
    help="Go on even if the source is empty, lacks over half of the items, or would replace over half their vectors "
    "after a reembed.",
)
@click.option("--dry-run", is_flag=True, help="Show what would change, and write nothing.")
@click.option("--watch", is_flag=True, help="Then sync again whenever the source changes, until Ctrl-C.")
@options.with_settings
@options.chunk_options
def sync(connect: Connect, source: str | None, watch: bool, settings: dict[str, Any], **asked: Any) -> None:
    """Make the store equal to a source, by id. Without one, it is the last file or query again.

    Only items that meet --where may be deleted.
    """
    store = connect(**settings)

    def once() -> None:
        with _change(last=not watch) as landed:
            report = store.sync(source, **asked)
            if not watch or report.rows or report.updated or report.deleted:
                _show_new_store(report)
                _show_sync(report, asked["dry_run"])
        if watch and landed.interrupted:
            raise KeyboardInterrupt

    if not watch:
        return once()
    known = store.searcher.catalog().source if source is None and asked["sql"] is None else None
    files = known["files"] * (not known["sql"]) if known else [source, *asked["with_"]] if source else []
    repeat(once, [*map(Path, files)])


@command("chip card", "spam --remove")
@click.argument("old")
@click.argument("new", required=False)
@click.option("--remove", is_flag=True, help="Take the label off every item, in place of a new name.")
@options.train_option(TrainOrWait, "later leaves it to hashdb train.")
def rename_label(connect: Connect, old: str, new: str | None, remove: bool, train: TrainOrWait) -> None:
    """Rename a label. If items have the new one, the two are merged."""
    if remove == (new is not None):
        raise click.ClickException("Give either the new label or --remove, and not both.")
    with _change():
        report = connect().rename_label(old, new, train=train)
        click.echo(f"Changed the label of {_counted(report.updated, 'item', 'items')}.")
        _show(report)


@command("--rename cost=price --drop note --types stock=DOUBLE", "--rank cosine")
@options.pairs_option("--rename", "NAME=NEW", "Rename a metadata column or a modality.")
@click.option("--drop", metavar="NAME", multiple=True, help="Drop a metadata column or a modality.")
@options.pairs_option("--types", "COLUMN=TYPE", "Give a column another SQL type, if that changes no value.")
@options.rank_option("Pin the rank of searches that name none.")
def alter(connect: Connect, **asked: Any) -> None:
    """Rename, drop or retype columns and modalities, or pin the store's rank."""
    if not any(asked.values()):
        raise click.ClickException("Give --rename, --drop, --types or --rank.")
    with _change():
        connect().alter(**asked)
        click.echo("Altered the store.")


@command("text intfloat/e5-small-v2", "image new_vectors.parquet")
@click.argument("modality")
@click.argument("source", metavar="MODEL|FILE")
@click.option("--column", metavar="COLUMN", help="The words, or the pictures' paths.  [default: the modality's own]")
@click.option("--query-prefix", metavar="TEXT", help=options.PREFIX.format("query"))
@click.option("--document-prefix", metavar="TEXT", help=options.PREFIX.format("document"))
@click.option("--id-column", metavar="COLUMN", help="The ids, in a file.  [default: id]")
def reembed(connect: Connect, modality: str, source: str, **asked: Any) -> None:
    """Move a modality to another model, or to the vectors in a file. If it is stopped, run it again to go on."""
    with _change():
        report = connect().reembed(modality, source, **asked)
        click.echo(f"Round {report.round}: moved {_counted(report.rows, 'item', 'items')} to {report.source}.")


@command("17 42", '--where "stock = 0"')
@click.argument("ids", metavar="[ID]...", nargs=-1)
@options.where_options
@options.missing_option
def delete(connect: Connect, ids: tuple[str, ...], **asked: Any) -> None:
    """Delete items by id or by --where. Put -- before an id that starts with a minus."""
    with _change():
        click.echo(f"Deleted {_counted(connect().delete(ids or None, **asked), 'item', 'items')}.")


@command("better.duckdb --bits 256")
@click.argument("new", metavar="NEW.duckdb")
@options.with_settings
def rebuild(connect: Connect, new: str, settings: dict[str, Any]) -> None:
    """Train a new store afresh from the kept features, with this one's settings unless others are given."""
    with _change():
        _show(connect(read_only=True).rebuild(new, **settings))


@command()
def upgrade(connect: Connect) -> None:
    """Bring a store to the current format, and make its index folder if that is missing or out of date.

    Any write does both. An earlier hashdb cannot open the upgraded store.
    """
    store = connect()
    with _change():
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


def _show_new_store(report: hashdb.Report) -> None:
    if report.round == 1:
        click.echo("Columns: " + ", ".join(f"{name} ({role})" for name, role in report.roles.items()))
        click.echo(f"Searches rank by {report.rank}.")


def _show_preview(report: hashdb.Report) -> None:
    if report.preview:
        rows = [(name, role, *report.preview[name]) for name, role in report.roles.items()]
        output.show_rows(["column", "role", "type", "first"], rows, "table")
        classes = _counted(len(report.new_classes), "new class", "new classes") + _some(report.new_classes, 50)
        click.echo(f"Would ingest {', '.join(_counts(report, classes))}. Nothing was written.")


def _show_sync(report: hashdb.Report, dry_run: bool) -> None:
    counts = {"added": report.rows, "updated": report.updated, "deleted": report.deleted, "unchanged": report.unchanged}
    parts = (f"{count:,} {what}" + _some(report.examples.get(what, []) * dry_run) for what, count in counts.items())
    click.echo(f"{report.source}: {', '.join(parts)}." + " Nothing was written." * dry_run)


def _counts(report: hashdb.Report, classes: str) -> list[str]:
    others = ((report.skipped, "skipped"), (report.replaced, "replaced"), (report.unchanged, "unchanged"))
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
