"""The `hashdb` command: a thin layer over the public library."""

import gc

import click

from . import evaluating, labels, reading, serving, writing
from .options import OWN_PROCESS


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="hashdb")
def main() -> None:
    """Similarity search inside a DuckDB file, for collections that keep growing and changing.

    \b
    Example:
      hashdb ingest chunk.parquet
      hashdb query --image feat.npy
    """


for command in (*writing.COMMANDS, *reading.COMMANDS, *labels.COMMANDS, *evaluating.COMMANDS, *serving.COMMANDS):
    main.add_command(command)


def run() -> None:
    """The installed command. Most of a query's time is imports, which leave the garbage collector nothing to find."""
    gc.set_threshold(100_000)
    try:
        main(prog_name="hashdb", obj=OWN_PROCESS)
    finally:
        gc.freeze()
