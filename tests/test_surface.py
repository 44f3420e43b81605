"""The interface promise. `surface.txt` lists all that is public: a line may be added, but never changed or removed."""

import ast
import dataclasses
import inspect
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import hashdb.cli
from hashdb.cli import main
from samples import CENTRES, chunk

import hashdb
import hashdb.spark
from hashdb.hashing.methods import resolve_settings
from hashdb.langchain import HashDB
from hashdb.server import access, app
from hashdb.settings import METHODS

HERE = Path(__file__).parent
QUERY = f"'image', {CENTRES[0].tolist()}"
VIEWS = ("items", "labels", "codes", "features", "functions", "rounds")
MACROS = {"search": QUERY, "distances": QUERY, "encode": QUERY, "similar": "1"}


def parameters(name, function):
    """One line each, so that a new keyword is a new line."""
    yield name
    for place, given in enumerate(inspect.signature(function).parameters.values()):
        position = f" at {place}" if given.kind == given.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({given.replace(annotation=given.empty)}{position})"


def python_names(store):
    yield from (f"hashdb.{name}" for name in hashdb.__all__)
    yield from parameters("hashdb.connect", hashdb.connect)
    yield from parameters("hashdb.evaluate", hashdb.evaluate)
    for owner, prefix, names in ((store, "Store", dir(store)), (hashdb.spark, "hashdb.spark", hashdb.spark.__all__)):
        for name in names:
            if not name.startswith("_") and name not in ("searcher", "writer"):  # those are for the server and Spark
                yield from parameters(f"{prefix}.{name}", getattr(owner, name))
    yield from parameters("hashdb.langchain.HashDB", HashDB)
    yield from (f"Report.{field.name}" for field in dataclasses.fields(hashdb.Report))
    yield from (f"Store.info()[{name!r}]" for name in store.info())
    for method in METHODS:
        yield from (
            f"setting {method} {name}={value}" for name, value in resolve_settings({"method": method}).flat().items()
        )


def cli_names():
    for name, command in main.commands.items():
        for option in command.params:
            choices = "|".join(getattr(option.type, "choices", ()))
            yield from (f"cli {name} {flag} {choices}".strip() for flag in (*option.opts, *option.secondary_opts))


def sql_names(store):
    sources = {name: f"hashdb_{name}" for name in VIEWS} | {
        name: f"hashdb_{name}({given})" for name, given in MACROS.items()
    }
    for name, source in sources.items():
        for column in store.sql(f"DESCRIBE FROM {source}").to_pylist():
            yield f"sql hashdb_{name}.{column['column_name']} {column['column_type']}"
    macros = "SELECT function_name, parameters FROM duckdb_functions() WHERE function_name SIMILAR TO 'hashdb_[a-z]+'"
    yield from (f"sql {row['function_name']}({', '.join(row['parameters'])})" for row in store.sql(macros).to_pylist())


def routes(store):
    described = app.create(store, access.Access(), True).openapi()
    yield from (f"http {verb} {path}" for path, verbs in described["paths"].items() for verb in verbs)
    for name, schema in described["components"]["schemas"].items():
        yield from (f"http {name}.{field}" for field in schema.get("properties", ()))


def test_the_public_surface_is_the_listed_one(path):
    with hashdb.connect(path) as store:
        store.ingest(chunk(year=None))
        found = {*python_names(store), *cli_names(), *sql_names(store), *routes(store)}
    listed = set((HERE / "surface.txt").read_text().splitlines())
    assert sorted(listed - found) == [], "these were released, and must keep working"
    assert sorted(found - listed) == [], "list these in surface.txt if they are meant to be kept for good"


def test_imports_point_one_way():
    layers = [
        {"evaluation", "langchain", "server", "spark"},
        {"store"},
        {"admin", "labels"},
        {"search"},
        {"write"},
        {"io", "embeddings", "hashing", "index", "storage"},
    ]

    def depth(part):
        return next((place for place, layer in enumerate(layers) if part in layer), len(layers))

    root = Path(hashdb.__file__).parent
    for file in set(root.rglob("*.py")) - {root / "__init__.py"}:
        own = file.relative_to(root).with_suffix("").parts[0]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("hashdb"):
                for part in {f"{node.module}.{name.name}".split(".")[1] for name in node.names} - {own}:
                    assert depth(part) > depth(own) or depth(own) == depth(part) == len(layers), (
                        f"{file} imports {part}"
                    )


def modules():
    """Each module's name, and the modules that it imports, wherever in it that is."""
    files = {"hashdb": Path(hashdb.__file__).parent, "hashdb.cli": Path(hashdb.cli.__file__).parent}
    trees = {
        ".".join([package, *file.relative_to(root).with_suffix("").parts]).removesuffix(".__init__"): file
        for package, root in files.items()
        for file in root.rglob("*.py")
    }
    for name, file in trees.items():
        imports = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
        named = [(node.module, f"{node.module}.{one.name}") for node in imports for one in node.names]
        yield name, {inner if inner in trees else outer for outer, inner in named} & trees.keys() - {name}


def test_no_modules_import_each_other():
    assert list(TopologicalSorter(dict(modules())).static_order())  # which raises CycleError


def test_no_two_modules_have_one_name():
    files = [*Path(hashdb.__file__).parent.rglob("[a-z]*.py"), *Path(hashdb.cli.__file__).parent.rglob("[a-z]*.py")]
    assert [name for name, count in Counter(file.stem for file in files).items() if count > 1] == []
