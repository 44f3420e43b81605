"""What a filter's answer depends on, as DuckDB's parser and catalog tell it."""

import json
from collections.abc import Collection, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import duckdb

from hashdb.storage.transaction import Connection, Transaction, literal

#: The parts of an expression that read nothing but what is inside them.
_PLAIN = {
    "BETWEEN",
    "CASE",
    "CAST",
    "COLLATE",
    "COMPARISON",
    "CONJUNCTION",
    "CONSTANT",
    "OPERATOR",
    "PARAMETER",
    "TYPE",
}
_NAMING = {"COLUMN_REF", "FUNCTION", "LAMBDA"}


class Depends(IntEnum):
    ON_THE_ROW = 0
    ON_MACROS = 1  # which are the database's own, and read only the row
    ON_MORE = 2  # a clock, dice, a setting or another table; or it is not known


class Expression(NamedTuple):
    plain: bool
    #: In lower case: the first part of each name that it reads, and each function that it calls.
    names: frozenset[str]
    calls: frozenset[str]


class Definition(NamedTuple):
    built_in: bool
    #: None for a function whose result can change from one query to the next.
    macro: str | None
    parameters: list[str]


#: Every macro and unsteady function, by name. One that is not here gives the same result for the same arguments.
Definitions = dict[str, list[Definition]]


def definitions(db: Transaction) -> Definitions:
    found: Definitions = {name: [Definition(True, None, [])] for name in ("unnest", "unlist")}
    for name, *definition in db.run(
        "SELECT lower(function_name), internal, macro_definition, parameters FROM duckdb_functions() "
        "WHERE function_type IN ('macro', 'aggregate') OR (function_type = 'scalar' AND stability <> 'CONSISTENT')"
    ):
        found.setdefault(name, []).append(Definition(*definition))
    return found


def parsed(parser: Connection, text: str) -> Expression:
    try:
        [(tree,)] = parser.execute(f"SELECT json_serialize_sql({literal(f'SELECT {text}')})").fetchall()
        nodes = list(_nodes(json.loads(tree)["statements"]))
    except (duckdb.Error, KeyError, RecursionError):
        return Expression(False, frozenset(), frozenset())

    def names(some: list[dict[str, Any]]) -> set[str]:
        return {node["column_names"][0].lower() for node in some if node["class"] == "COLUMN_REF"}

    parameters = names([inner for node in nodes if node["class"] == "LAMBDA" for inner in _nodes(node["lhs"])])
    calls = {node["function_name"].lower() for node in nodes if node["class"] == "FUNCTION" and not node["is_operator"]}
    plain = all(node["class"] in _PLAIN | _NAMING for node in nodes)
    return Expression(plain, frozenset(names(nodes) - parameters), frozenset(calls))


def depends(parser: Connection, expression: Expression, columns: Collection[str], known: Definitions) -> Depends:
    """A name that is not a column may be a clock, as `current_date` is."""
    if not expression.plain or not expression.names <= {name.lower() for name in columns}:
        return Depends.ON_MORE
    most = Depends.ON_THE_ROW
    for name in expression.calls:
        inner = known | {name: [Definition(False, None, [])]}  # so that a macro that calls itself ends the search
        for built_in, macro, parameters in known.get(name, ()):
            body = Depends.ON_MORE if macro is None else depends(parser, parsed(parser, macro), parameters, inner)
            most = max(most, body, Depends.ON_THE_ROW if built_in else Depends.ON_MACROS)
    return most


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict) and isinstance(tree.get("class"), str):
        yield tree
    for inner in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(inner)
