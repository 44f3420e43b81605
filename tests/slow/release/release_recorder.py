"""Calls hashdb's public interfaces, and records both what was passed and what came back."""

import csv
import dataclasses
import hashlib
import inspect
import io
import itertools
import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pyarrow as pa
from click.testing import CliRunner
from hashdb.cli import main

import hashdb

ANSWERS = {}
#: What has been used with success, spelt much as in surface.txt.
USED = set()
#: Fields that must be there, but whose values may differ.
FREE = {"ingested_at", "train_seconds", "format", "kernel", "notes", "detail"}
FREE |= {"index", "index.state", "index.bytes", "probability", "novelty"}
ROUTES = {
    "/search": ("Search", "Hits"),
    "/ingest": ("Ingest", "Ingested"),
    "/get": ("Get", "Items"),
    "/classify": ("Classify", "Predictions"),
    "/duplicates": ("Duplicates", "Pairs"),
    "/audit": ("Review", "Doubts"),
    "/suggest": ("Review", "Suggestions"),
    "/add": ("Add", "Added"),
    "/update": ("Update", "Updated"),
    "/train": (None, "Ingested"),
    "/compact": (None, None),
    "/delete": ("Delete", "Deleted"),
    "/info": (None, "Info"),
    "/rounds": (None, "Round"),
    "/labels": (None, "Label"),
    "/health": (None, "Health"),
}
NESTED = {"Search.filters": "Filter", "Ingest.items": "Item", "Hits.hits": "Hit", "Info.modalities": "Modality"}
NESTED |= {"Add.items": "Item", "Update.items": "Change", "Items.items": "Stored", "Pairs.pairs": "Pair"}
NESTED |= {"Predictions.predictions": "Prediction", "Doubts.items": "Doubt", "Suggestions.items": "Suggestion"}


def plain(value):
    if isinstance(value, hashdb.Report):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        USED.update({"hashdb.Report", *(f"Report.{name}" for name in fields)})
        return plain(fields)
    if isinstance(value, pa.Table):
        return {"types": [f"{field.name} {field.type}" for field in value.schema], "rows": plain(value.to_pylist())}
    if isinstance(value, dict):
        return {name: type(inner).__name__ if name in FREE else plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, str | Path):
        return str(value).replace(str(Path.cwd()), ".")
    return value if isinstance(value, int | float | None) else repr(value)


def keep(name, value):
    ANSWERS[f"{len(ANSWERS)}: {name}"[:240]] = plain(value)
    return value


def use(function, *arguments, **keywords):
    """Calls a public function or a method of a store, without keeping the answer."""
    result = function(*arguments, **keywords)
    owner = next((own for own in ("hashdb.spark", "hashdb.langchain") if function.__module__.startswith(own)), "hashdb")
    name = f"{'Store' if inspect.ismethod(function) else owner}.{function.__name__}"
    given = inspect.signature(function).bind(*arguments, **keywords).arguments
    USED.update({name, *(f"{name}({parameter})" for parameter in given)})
    return result


def ask(function, *arguments, **keywords):
    """The same, and keeps the answer."""
    shown = [f"{name}={value}" if isinstance(value, str | int) else name for name, value in keywords.items()]
    return keep(f"{function.__name__}({', '.join(shown)})", use(function, *arguments, **keywords))


def refused(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except hashdb.Error as error:
        kinds = ("Error", "InputError", "StoreError", "BusyError")
        found = [f"hashdb.{kind}" for kind in kinds if isinstance(error, getattr(hashdb, kind))]
        USED.update(keep(f"refused {function.__name__}({', '.join(keywords)})", found))
    else:
        raise AssertionError(f"{function.__name__} took {arguments} and {keywords}")


def sql(connection, name, **arguments):
    """All the columns of a view or macro. Its arguments are passed by name."""
    listed = ", ".join(f"{parameter} := {value!r}" for parameter, value in arguments.items())
    source = f"{name}({listed})" if arguments else name
    query = f"SELECT {source} AS bits" if name == "hashdb_hamming" else f"SELECT * FROM {source}"
    columns = dict(row[:2] for row in connection.execute(f"DESCRIBE {query}").fetchall())
    order = "" if name in ("hashdb_search", "hashdb_similar", "hashdb_nearest") else " ORDER BY ALL"
    types = [f"{column} {kind}" for column, kind in columns.items()]
    USED.update({f"sql {name}({', '.join(arguments)})", *(f"sql {name}.{column}" for column in types)})
    records = [dict(zip(columns, row, strict=True)) for row in connection.execute(query + order).fetchall()]
    # Long arrays are kept as bytes, which `plain` turns into a checksum.
    for record in records:
        record |= {key: repr(record[key]).encode() for key in record.keys() & {"vector", "weights", "hidden_weights"}}
    keep(f"sql {source}", {"types": types, "rows": records})


def _flags(command, words):
    USED.update(f"cli {command} {word}" for word in words if word.startswith("-"))
    USED.update(f"cli {command} {flag} {value}" for flag, value in itertools.pairwise(words))
    if words and not words[0].startswith("-"):
        USED.add(f"cli {command} ARGUMENT")


def _printed(text, words):
    if "json" in words:
        return json.loads(text)
    if "csv" in words:
        return list(csv.DictReader(io.StringIO(text)))
    text = re.sub(r"(?m)^Searches rank by .*\n", "", text).replace("with new labels", "with new codes")
    return re.sub(r"trained in [\d.]+ s", "trained", text).splitlines()


def cli(line, db="shop.duckdb", ok=True, read=None, **variables):
    """Keeps the exit code and stdout, or what `read` makes of it. With `db`, passes every command's options."""
    command, *words = shlex.split(line)
    common = ["--db", db, "--collection", "main", "--threads", "1", "--timeout", "30"] if db else []
    result = CliRunner().invoke(main, [command, *common, *words], env=variables, catch_exceptions=False)
    assert (result.exit_code == 0) == ok, f"{line}: {result.output}"
    if ok:
        _flags(command, words + common)
    printed = read(result.stdout) if read else _printed(result.stdout, words)
    keep(f"hashdb {line}", {"exit": result.exit_code, "stdout": printed})


def installed(*words):
    """The `hashdb` script that this side's install made."""
    return [sys.executable, shutil.which("hashdb"), *words]


def _fields(schema, value):
    for record in value if isinstance(value, list) else [value]:
        for name, inner in record.items():
            USED.add(f"http {schema}.{name}")
            if nested := NESTED.get(f"{schema}.{name}"):
                _fields(nested, list(inner.values()) if isinstance(inner, dict) else inner)


@contextmanager
def serving(line, **headers):
    """Runs `hashdb serve` on loopback, and gives a function that sends it a request."""

    def request(route, body=None, ok=True, kept=True, **headers):
        verb = "get" if body is None else "post"
        response = client.request(verb, route, json=body, headers=headers)
        assert response.is_success == ok, f"{route} {body}: {response.text}"
        answer = json.loads(response.text or "{}") if route in ROUTES else response.headers["content-type"]
        keep(f"{verb} {route} {' '.join(body or ())}", {"status": response.status_code, "body": kept and answer})
        if not ok:
            _fields("Problem", answer)
        elif route in ROUTES:
            USED.add(f"http {verb} {route}")
            _fields(ROUTES[route][0], body or {})
            _fields(ROUTES[route][1], answer)

    words = [*shlex.split(line), "--port", "0"]
    with subprocess.Popen(installed("serve", *words), stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(filter(None, (re.search(r"http://127\.0\.0\.1:\d+", said) for said in server.stderr)))
            with httpx.Client(base_url=address[0], headers=headers, timeout=300, trust_env=False) as client:
                yield request
            _flags("serve", words)
        finally:
            server.terminate()
