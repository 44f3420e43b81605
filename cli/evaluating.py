"""The command that measures the methods on a user's own data."""

from typing import Any, get_args

import click

import hashdb
from hashdb.settings import METHODS, Rank

from .options import Connect, column_options, encoder_options, format_option, modality_option, set_option, with_store
from .output import show_rows


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path())
@click.option(
    "--method",
    type=click.Choice(METHODS),
    multiple=True,
    default=METHODS[:1],
    show_default=True,
    help="A learner. Repeat it to compare several.",
)
@click.option("--bits", metavar="N", type=int, multiple=True, help="A code length. Repeat it to compare several.")
@click.option("--detail-bits", metavar="N", type=int, help="How many of them describe looks.  [default: half]")
@click.option("--seed", metavar="N", type=int, help="Fixes every random choice, the held-out rows too.")
@set_option
@click.option("--holdout", metavar="SHARE", type=float, help="The share of each file to ask with.  [default: 0.1]")
@click.option(
    "--queries",
    metavar="FILE",
    type=click.Path(),
    multiple=True,
    help="Labelled queries instead: one file for all rounds, or repeated, one for each.",
)
@click.option("--last-k", metavar="K", type=int, help="How many versions a query sums over.  [default: the method's]")
@click.option(
    "--rank",
    type=click.Choice(get_args(Rank)),
    default="hamming",
    show_default=True,
    help="As in query. cosine and blend add rows, blend at several weights.",
)
@click.option("--plot", metavar="FILE", type=click.Path(), help="Draw the curves by round, as .png, .svg or .pdf.")
@column_options
@modality_option
@encoder_options
@format_option
@with_store
def evaluate(
    connect: Connect, files: tuple[str, ...], queries: tuple[str, ...], own: dict[str, Any], form: str, **options: Any
) -> None:
    """Replay labelled files as rounds, and score the methods beside exact cosine, ITQ and never retraining.

    No store is opened or created.

    \b
    Example:
      hashdb evaluate monday.parquet tuesday.parquet
      hashdb evaluate chunk-*.parquet --method codebook --method oh-els --bits 32 --bits 64 --plot curves.png
    """
    threads = click.get_current_context().params["threads"]
    table = hashdb.evaluate(files, queries=queries, threads=threads, **options, **own)
    rows = [list(row.values()) for row in table.to_pylist()]
    if form == "table":
        rows = [[round(cell, 3) if isinstance(cell, float) else cell for cell in row] for row in rows]
    show_rows(table.column_names, rows, form)
    click.echo(table.schema.metadata[b"verdict"].decode(), err=True)


COMMANDS = (evaluate,)
