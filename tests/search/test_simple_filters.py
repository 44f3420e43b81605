"""A filter that is worked out on the index's own columns keeps the rows that DuckDB would."""

import math
import random

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from samples import chunk

import hashdb
from hashdb.search import simple_filters
from hashdb.storage.filters import Filter, Parameters

VALUES = {
    "stock": [0, 1, -1, 7, 2**53, 2**53 + 1, 2**63 - 1, -(2**63)],
    "price": [
        0.0,
        -0.0,
        0.1,
        0.3,
        0.1 + 0.2,
        7.0,
        -2.5,
        2.0**53,
        91.27555772777217,
        1e300,
        math.inf,
        -math.inf,
        math.nan,
    ],
    "Two words": ["", "a", "A", "it's", "é", "z", "😀", "7", "a AND b", "?", "true"],
    "order": [1, 2, 7],
    "sold": [True, False],
}
ODD = ["NULL", "1e1", "007", "7.", "1_0", "'7'", "true", "2.5", "stock", "0.30000000000000004", "9" * 19, "1e999", "+1"]


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """A view of two segments and a tail, the last of which has a new column. Also DuckDB, with the same rows."""
    draw = random.Random(0)

    def rows(first, count, **more):
        columns = {name: draw.choices([*values, None], k=count) for name, values in VALUES.items()}
        labels = draw.choices([["ant"], ["bee", "cat"], ["cat"], []], k=count)
        return chunk(first, count, label=labels, **{name: pa.array(own) for name, own in columns.items()}, **more)

    with hashdb.connect(tmp_path_factory.mktemp("filters") / "store.duckdb", hold=True) as store:
        store.ingest(rows(0, 300))
        store.ingest(rows(1000, 60, late=range(60)), train="never")
        store.rename_label("bee", "wasp")
        store.add(rows(2000, 20))
        view = store.searcher.view()
    with duckdb.connect() as connection:
        connection.from_arrow(view.index.table(view.index.schema.names)).create("items")
        yield view, connection


def drawn_filter(draw, parameters, depth=0):
    def value(name):
        own = draw.choice(VALUES.get(name, [2010, 30]))
        if draw.random() < 0.08:
            return draw.choice(ODD)
        if draw.random() < 0.3:
            own = draw.choice([7, 2.5, "7", True, None]) if draw.random() < 0.1 else own
            if isinstance(parameters, list):
                return parameters.append(own) or "?"
            parameters[key := f"p{len(parameters)}"] = own
            return f"${key}"
        return "'" + own.replace("'", "''") + "'" if isinstance(own, str) else repr(own)

    if depth < 3 and draw.random() < 0.45:
        form = draw.choice(["{} AND {}", "{} or {}", "({}) and({})", "NOT {}", "not ({})", "({} OR {})"])
        return form.format(*(drawn_filter(draw, parameters, depth + 1) for _ in range(form.count("{}"))))
    name = draw.choice([*VALUES, "year", "late", "id"])
    column = draw.choice([f'"{name}"', f'"{name.upper()}"', name, name.title()][: 2 if " " in name else 4])
    signs = [f"{gap}{sign}{gap}{{}}" for sign in ("<", "<=", ">", ">=", "=", "==", "!=", "<>") for gap in ("", " ")]
    others = [" IN ({})", " in ({}, {},{})", " NOT IN ({}, {})", " BETWEEN {} AND {}", " not between {} and {}"]
    form = draw.choice([*signs, *others, *others, " IS NULL", " is not null", ""])
    return column + form.format(*(value(name) for _ in range(form.count("{}"))))


def by_index(view, wanted):
    return simple_filters.passing(view.index, view.snapshot.manifest.classes, wanted)


def test_a_simple_filter_keeps_the_rows_that_duckdb_does(searched):
    (view, connection), draw, simple = searched, random.Random(1), 0
    for _ in range(1500):
        where = drawn_filter(draw, parameters := draw.choice([[], {}]))
        labels = draw.choice([None, None, None, ("ant",), ("wasp", "ant"), ("bee",), ("cat", "none")])
        wanted = Filter(where, labels, None, Parameters.of(parameters or None))
        if (keep := by_index(view, wanted)) is not None:
            query = f"SELECT coalesce({wanted.sql()}, false) AS keep FROM items"
            assert np.array_equal(keep, connection.execute(query, parameters).fetchnumpy()["keep"]), wanted
            simple += 1
    assert simple > 600


@pytest.mark.parametrize(
    ("where", "parameters"),
    [
        ("", None),
        ("order = 1", None),
        ("stock", None),
        ("stock = 1 stock = 2", None),
        ("(stock = 1", None),
        ("stock = 1) OR (sold", None),
        ("stock = 1 AND", None),
        ("stock = 1 -- OR sold", None),
        ("stock = ?", None),
        ("stock = ?", [1, 2]),
        ("stock = $a", {"a": 1, "b": 2}),
        ("\"Two words\" = 'a' COLLATE NOCASE", None),
        ("NOT " * 5000 + "sold", None),
    ],
    ids=lambda given: str(given)[:30],
)
def test_any_other_is_left_to_duckdb(searched, where, parameters):
    assert by_index(searched[0], Filter(where, parameters=Parameters.of(parameters))) is None
