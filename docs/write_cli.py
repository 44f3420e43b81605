"""Writes `cli.md` from the commands' own help: `python docs/write_cli.py`."""

from collections import Counter
from pathlib import Path

import click
from hashdb.cli import main

#: An option that more commands take is described once, at the end.
REPEATS = 3
OPENING = """<!-- Written by write_cli.py from the help texts in cli/. Edit those. -->
# Command line

`hashdb COMMAND --help` adds examples. Results go to stdout, and notes and errors to stderr. An error exits with a
non-zero status. A table cuts long cells, but never ids. JSON is one array of objects, in which a decimal too long
for a double is a string. In CSV, text that a spreadsheet would run as a formula gets a leading apostrophe.

`HASHDB_KERNEL` forces a scan: `avx512`, `avx2`, `neon`, `portable` or `numpy`.

Every command takes:
"""


def entry(option: click.Option) -> str:
    value = option.metavar or "|".join(getattr(option.type, "choices", ()))
    text = " ".join(option.help.split()).replace("[default: ", "Default: ").replace("]", ".")
    if not (option.is_flag or option.multiple) and isinstance(option.default, str | int | float):
        text += f" Default: `{option.default}`."
    flags = f"{'/'.join([*option.opts, *option.secondary_opts])} {value}".strip()
    return f"- `{flags}`" + f" or `{option.envvar}`" * bool(option.envvar) + f": {text}"


def options(command: click.Command) -> dict[str, str]:
    return {option.opts[0]: entry(option) for option in command.params if isinstance(option, click.Option)}


def page() -> str:
    commands = dict(sorted(main.commands.items()))
    uses = Counter(line for command in commands.values() for line in options(command).values())
    shared = sorted(line for line, count in uses.items() if REPEATS < count < len(commands))
    parts = [OPENING, *(line for line, count in uses.items() if count == len(commands))]
    for name, command in commands.items():
        usage = " ".join([name, *command.collect_usage_pieces(click.Context(command))[1:]])
        parts += [f"\n## {name}\n", f"`hashdb {usage}`: " + " ".join(command.help.split("\b")[0].split())]
        if own := [line for line in options(command).values() if uses[line] <= REPEATS]:
            parts += ["", *own]
        if others := [f"`{flag}`" for flag, line in options(command).items() if line in shared]:
            parts += ["", f"[Shared](#shared-options): {', '.join(others)}."]
    return "\n".join([*parts, "\n## Shared options\n", *shared, ""])


if __name__ == "__main__":
    Path(__file__).with_name("cli.md").write_text(page())
