"""What the commands share: their group, their options, and the one place where a library error becomes a message."""

import functools
import inspect
import json
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, get_args

import click

import hashdb
from hashdb.errors import Option, spelled
from hashdb.settings import DEFAULT_ENCODING, DEFAULT_TIMEOUT, METHODS, DecimalMark, Missing, OnConflict, Rank

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
#: Opens the store that `--db` names until the command ends, with any further arguments of `hashdb.connect`.
Connect = Callable[..., "hashdb.Store"]
#: The context's `obj` when the process ends with the command.
OWN_PROCESS = object()


_STORE_OPTIONS = (
    click.Option(
        ["--db"],
        metavar="PATH",
        envvar="HASHDB_DB",
        show_envvar=True,
        default="hashdb.duckdb",
        help="The store's DuckDB file.",
    ),
    click.Option(
        ["--collection"],
        metavar="NAME",
        envvar="HASHDB_COLLECTION",
        show_envvar=True,
        help="Which of the file's stores.  [default: main]",
    ),
    click.Option(["--threads"], metavar="N", type=click.IntRange(1), help="How many cores to use.  [default: all]"),
    click.Option(
        ["--timeout"],
        metavar="SECONDS",
        type=click.FloatRange(0),
        envvar="HASHDB_TIMEOUT",
        show_envvar=True,
        default=DEFAULT_TIMEOUT,
        help="How long to wait for another process.",
    ),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True})
@click.version_option(package_name="hashdb")
def main() -> None:
    """Similarity search inside a DuckDB file, for collections that keep growing and changing.

    \b
    Example:
      hashdb ingest chunk.parquet
      hashdb query --image feat.npy
    """


def command(*examples: str) -> Callable[[Command], click.Command]:
    """Makes a function a command, and passes it a `connect` that applies the options which every command takes.

    Each example is what follows the command's name.
    """

    def register(function: Command) -> click.Command:
        @functools.wraps(function)
        def run(db: str, collection: str | None, threads: int | None, timeout: float, **given: Any) -> None:
            if db == ":memory:":
                raise click.BadParameter("a store in memory would end with the command. Name a file", param_hint="--db")

            def connect(**more: Any) -> "hashdb.Store":
                store = hashdb.connect(db, collection=collection, threads=threads, timeout=timeout, **more)
                return opened.enter_context(store)

            logging.getLogger("hashdb").addHandler(notes := _Notes())
            try:
                with ExitStack() as opened:
                    function(connect, **given)
            except hashdb.Error as error:
                raise click.ClickException(spelled(error.message, as_flag)) from error
            finally:
                logging.getLogger("hashdb").removeHandler(notes)

        made = main.command()(run)
        lines = "".join(f"\n  hashdb {made.name} {example}".rstrip() for example in examples or [""])
        made.help = f"{inspect.getdoc(function)}\n\n\b\nExample:{lines}"
        made.params += _STORE_OPTIONS
        return made

    return register


def as_flag(option: Option) -> str:
    name, value = {"database": "db"}.get(option.name, option.name.rstrip("_").replace("_", "-")), option.value
    if isinstance(value, dict):
        return " ".join(f"--{name} {key}={inner}" for key, inner in value.items())
    return f"--no-{name}" if value is False else f"--{name}" if value in (None, True) else f"--{name} {value}"


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(spelled(record.getMessage() if record.args else record.msg, as_flag), err=True)


def stacked(*options: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def choice_option(flag: str, choices: Any, help: str) -> Decorator:
    """`choices` is a `Literal`, whose first value is the default."""
    return click.option(flag, type=click.Choice(get_args(choices)), default=get_args(choices)[0], help=help)


def pairs_option(flag: str, metavar: str, help: str) -> Decorator:
    """A repeated NAME=VALUE, which the command gets as a dict."""
    return click.option(flag, metavar=metavar, multiple=True, callback=_pairs, help=help)


def _pairs(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for value in values:
        name, equals, rest = value.partition("=")
        if not (name and equals and rest):
            raise click.BadParameter(f"expected {option.metavar}, not {value!r}")
        if found.setdefault(name, rest) != rest:
            raise click.BadParameter(f"{name} is given twice")
    return found


def _own_settings(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """They are passed as keywords beside the command's other options, so they must not share a name with one."""
    settings = {name.replace("-", "_"): value for name, value in _pairs(context, option, values).items()}
    if taken := settings.keys() & {"read_only", "database", "path", *(other.name for other in context.command.params)}:
        raise click.BadParameter(f"{min(taken)} is not one of a method's own settings")
    return settings


def with_settings(command: Command) -> Command:
    """Adds the options that fix a store's settings, and passes the command those given as `settings`."""

    @click.option("--method", type=click.Choice(METHODS), help=f"The learner.  [default: {METHODS[0]}]")
    @click.option("--bits", metavar="N", type=int, help="The length of a code.  [default: the method's]")
    @detail_bits_option
    @click.option("--seed", metavar="N", type=int, help="Fixes every random choice.")
    @click.option(
        "--keep-features/--no-keep-features",
        default=None,
        help="Features are kept by default. Without them, a store has only its codes.",
    )
    @rank_option("Pin the rank of searches that name none.")
    @set_option
    @functools.wraps(command)
    def run(*arguments: Any, own: dict[str, str], **given: Any) -> None:
        common = {name: given.pop(name) for name in ("method", "bits", "detail_bits", "seed", "keep_features", "rank")}
        command(*arguments, settings=common | own, **given)

    return run


def rank_option(help: str) -> Decorator:
    return click.option("--rank", type=click.Choice(get_args(Rank)), help=help)


def train_option(choices: Any, help: str = "") -> Decorator:
    return choice_option("--train", choices, f"auto trains only on new classes or a lower score. {help}".strip())


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


set_option = click.option(
    "--set",
    "own",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_own_settings,
    help="A method's own setting, such as alpha=2.",
)
detail_bits_option = click.option(
    "--detail-bits", metavar="N", type=int, help="How many bits describe looks.  [default: half]"
)
where_options = stacked(
    click.option("--where", metavar="SQL", help="Only items for which this expression is true."),
    click.option(
        "--parameters",
        metavar="VALUE",
        multiple=True,
        callback=lambda context, option, values: list(map(_json_or_text, values)) or None,
        help="The value of a ? in --where, as JSON or else as text. Repeat it for each.",
    ),
)
on_conflict_option = choice_option(
    "--on-conflict", OnConflict, "What to do with an id that is repeated or already stored."
)
missing_option = choice_option("--missing", Missing, "What to do with an unknown id.")
format_option = click.option(
    "--format", "form", type=click.Choice(["table", "json", "csv"]), default="table", help="How to print the rows."
)
encoding_option = click.option(
    "--encoding", metavar="NAME", default=DEFAULT_ENCODING, help="The encoding of text files, such as cp1252."
)
column_options = stacked(
    encoding_option,
    click.option(
        "--decimal", type=click.Choice(get_args(DecimalMark)), help="The mark before a text file's fractions."
    ),
    click.option("--id-column", metavar="COLUMN", help="The ids.  [default: id]"),
    click.option("--label-column", metavar="COLUMN", help="The labels.  [default: labels or label]"),
    click.option("--multi-hot", is_flag=True, help="The labels are a 0/1 matrix."),
    click.option(
        "--metadata",
        metavar="COLUMN",
        multiple=True,
        help="Keep this column as metadata, even if it holds vectors.",
    ),
)
PREFIX = "Goes before each {}, in place of the model's own prompt."
modality_option = pairs_option(
    "--modality",
    "NAME=COLUMN",
    "Make this column the modality NAME. It may be a field, as in a.b, or several: a,b,c or a...z.",
)
#: For the commands that read whole items.
chunk_options = stacked(
    column_options,
    modality_option,
    pairs_option(
        "--encoder", "NAME=MODEL", "The model, by name or folder, that encodes a modality, or that made its vectors."
    ),
    pairs_option("--query-prefix", "NAME=TEXT", PREFIX.format("query")),
    pairs_option("--document-prefix", "NAME=TEXT", PREFIX.format("document")),
    click.option(
        "--skip-unreadable", is_flag=True, help="Leave out corrupt or oversized pictures, instead of stopping."
    ),
)
source_options = stacked(
    click.option(
        "--sql", metavar="SELECT", help="Take the rows from a query over the store's own database, after any ATTACH."
    ),
    click.option(
        "--with",
        "with_",
        metavar="FILE",
        multiple=True,
        help="Add this file's columns, row by row, such as the ids and labels of a matrix. Repeat it for each.",
    ),
)
