"""The views and macros stored in the file. They are filled in for the store's code length, id type and metadata."""

from importlib.resources import files
from string import Template

from hashdb.limits import MAX_LAST_K
from hashdb.scale import FAR, FARTHEST, NARROWEST, SPREAD_POWER
from hashdb.storage import catalog
from hashdb.storage.transaction import Transaction, code_list, literal, quoted, word_columns
from hashdb.storage.versions import PIECE

#: A query pays only for the first of these plane counts that holds its heaviest weight.
PLANE_COUNTS = (1, 3, 4, MAX_LAST_K.bit_length())
#: A row for each piece of the list `s.x`, to match those of `hashdb_weights`. A slice would copy the whole list.
PIECES = f"""unnest(range((len(s.x) - 1) // {PIECE} + 1))::INTEGER AS piece, unnest(list_transform(
    range(1, len(s.x) + 1, {PIECE}), lambda p: list_transform(range(p, p + {PIECE}), lambda i: coalesce(s.x[i], 0))
)) AS x"""
#: True, or else an error. DuckDB looks up a macro's tables in the current database, whichever the macro is from. A
#: copy of the file has the same uuid, so the statement is also searched for a macro of another attached database.
OWN = Template(r"""CASE WHEN (SELECT any_value(s.uuid) FROM ${inside}hashdb_store s) = '${uuid}' AND NOT EXISTS (
    FROM duckdb_databases() d WHERE d.database_name <> current_database() AND regexp_matches(
        replace(current_query(), '"', ''),
        '(?i)(^|[^\w.])' || regexp_escape(d.database_name)
            || '\s*\.\s*(\w+\s*\.\s*)?hashdb_(search|distances|similar|encode|nearest)\b'
    )
) THEN true ELSE error('hashdb: this macro is of another database than the current one. First run USE on its database')
END""")


def install(db: Transaction) -> None:
    bits, (id_type, metadata) = catalog.settings(db).bits, catalog.entry_types(db)
    words = word_columns(bits)
    planes = []
    for number, word in enumerate(words):
        conditions = {word: "v.ones > v.zeros", f"{word}_heaviest": "v.is_heaviest"}
        conditions |= {f"{word}_{plane}": f"v.weight & {1 << plane} > 0" for plane in range(PLANE_COUNTS[-1])}
        planes += [
            f"bit_or(CASE WHEN v.word = {number} AND {condition} THEN v.mask ELSE 0 END) AS {name}"
            for name, condition in conditions.items()
        ]
    cases = " ".join(f"WHEN q.heaviest < {1 << count} THEN {_weighted(words, count)}" for count in PLANE_COUNTS)
    # A macro finds bare names on its caller's path, so they take their schema. Their catalog is left out, since it
    # follows the file's name. DuckDB cannot tell a schema from a catalog of the same name, and then `USE` must do.
    ambiguous = db.one("SELECT count(*) FROM duckdb_databases() WHERE lower(database_name) = lower(?)", db.schema)
    uuid = db.one(f"SELECT uuid FROM {db}.hashdb_store")
    values = {
        "db": db,
        "in": "" if ambiguous else f"{quoted(db.schema)}.",
        "schema": literal(db.schema),
        "own": OWN.substitute(inside="" if ambiguous else f"{quoted(db.schema)}.", uuid=uuid),
        "metadata": "".join(f", {quoted(name)}" for name in metadata),
        "code": code_list(bits),
        "id_type": id_type,
        "max_last_k": MAX_LAST_K,
        "narrowest": NARROWEST,
        "slack": f"least(greatest(pow(m.longest / m.shortest, {SPREAD_POWER}), {FAR}), {FARTHEST})",
        "pieces": PIECES,
        "words": ", ".join(f"e.{word}" for word in words),
        "planes": ", ".join(planes),
        "weighted_distance": f"CASE {cases} END",
        "heaviest_wrong": _differing(words, "heaviest"),
        "plain_distance": " + ".join(f"bit_count(xor(e.{word}, q.{word}))::INTEGER" for word in words),
    }
    catalog.set_store(db, view_columns=metadata)
    with db.in_use():
        for name in ("views.sql", "macros.sql", "nearest.sql"):
            db.run(Template(files("hashdb.storage").joinpath("sql", name).read_text()).substitute(values))


def _differing(words: list[str], mask: int | str) -> str:
    return " + ".join(f"bit_count(xor(e.{word}, q.{word}) & q.{word}_{mask})::INTEGER" for word in words)


def _weighted(words: list[str], planes: int) -> str:
    return " + ".join(
        [_differing(words, 0), *(f"{1 << plane} * ({_differing(words, plane)})" for plane in range(1, planes))]
    )
