import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from hashdb.cli import main
from samples import CENTRES, CLASSES, chunk, saved

import hashdb
from hashdb.index.native import KERNELS


@pytest.fixture
def cli(tmp_path, path, monkeypatch):
    """In this process, which spares each command its imports."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, ok=True):
        result = CliRunner().invoke(main, [*map(str, arguments), "--db", str(path)], catch_exceptions=False)
        assert (result.exit_code == 0) == ok, result.stderr
        return result

    run.rows = lambda *arguments: json.loads(run(*arguments, "--format", "json").stdout)
    return run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    hashdb.connect(path := tmp_path_factory.mktemp("original") / "store.duckdb").ingest(chunk())
    return path


@pytest.fixture
def stocked(original, path):
    """A copy of a store of one chunk, with its index."""
    shutil.copytree(original.parent, path.parent, dirs_exist_ok=True)
    with hashdb.connect(path) as store:
        yield store


@pytest.fixture
def files(tmp_path):
    saved(chunk(), tmp_path / "a.parquet")
    saved(chunk(100, classes=4), tmp_path / "b.parquet")
    np.save(tmp_path / "q.npy", CENTRES[:2])


def test_a_day_in_the_life_of_a_store(cli, files, tmp_path):
    lines = cli(
        "ingest", "a.parquet", "b.parquet", "--method", "cph", "--set", "alpha=2", "--threads", 1
    ).stdout.splitlines()
    assert lines[0] == "Columns: id (id), label (labels), year (metadata), image (modality image)"
    assert lines[1] == "Searches rank by hamming."
    assert lines[3].startswith("Round 2: 40 rows from b.parquet, 1 new class ('dog'), trained in ")
    [info] = cli.rows("info")
    assert (info["items"], info["method"], info["alpha"], info["kernel"]) == (80, "cph", 2, KERNELS[0])
    assert [row["source"] for row in cli.rows("rounds")] == ["a.parquet", "b.parquet"]
    hits = cli.rows(
        "query", "--vector", "image=q.npy", "-k", 2, "--where", "round = 2", "--label", "ant", "--label", "bee"
    )
    assert [(hit["query"], hit["labels"], hit["round"]) for hit in hits] == [(0, ["ant"], 2)] * 2 + [
        (1, ["bee"], 2)
    ] * 2

    (tmp_path / "fix.csv").write_text("id,label\n3,fox\n")
    assert cli("update", "fix.csv").stdout.startswith("Updated 1 item, 1 with new codes.\nRound 3")
    assert cli("delete", 4, 5).stdout == "Deleted 2 items.\n"
    assert cli("verify").stdout.startswith("OK")
    assert len(cli("export", "out").stdout.splitlines()) == 3
    assert cli("rebuild", "new.duckdb", "--bits", 32).stdout.startswith("Round 1: 78 rows")


def test_a_mistake_is_one_line_on_stderr(cli, files, path):
    for arguments, message in (
        (["query", "--image", "q.npy"], "no store in"),
        (["ingest", "a.parquet", "typo.parquet"], "no file typo.parquet"),
        (["ingest"], "either files or --sql"),
        (["query"], "exactly one of"),
    ):
        result = cli(*arguments, ok=False)
        assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)
        assert message in result.stderr
    assert not path.exists()


def test_errors_and_notes_name_options_as_flags(cli, files, tmp_path):
    saved(chunk(200, label=None), tmp_path / "unlabelled.parquet")
    assert "Name one with --label-column." in cli("ingest", "unlabelled.parquet", "--no-keep-features").stderr
    assert "Pass --on-conflict skip or --on-conflict replace," in cli("ingest", "unlabelled.parquet", ok=False).stderr
    assert "made with --no-keep-features." in cli("query", "--id", 200, "--rerank", 5, ok=False).stderr
    assert "with --modality text=COLUMN." in cli("ingest", "a.parquet", "--encoder", "text=a/b", ok=False).stderr


def test_query_ranks_by_cosine_and_by_the_blend(stocked, cli, files, tmp_path):
    for flags, options in (
        ("--rank cosine --effort 2", {"rank": "cosine"}),
        ("--rank blend --exact --label-weight 2", {"rank": "blend", "exact": True, "label_weight": 2}),
    ):
        expected = stocked.search("image", tmp_path / "q.npy", 40, columns="*", **options).to_pylist()
        assert cli.rows("query", "--image", "q.npy", "-k", 40, *flags.split()) == expected
    refusal = cli("query", "--id", 1, "--rank", "hamming", "--label-weight", 1, ok=False).stderr
    assert "--label-weight does not apply to --rank hamming. It goes with --rank blend." in refusal


def test_stored_items_are_searched_by_the_modality_that_is_named(cli, path):
    with hashdb.connect(path) as store:
        store.ingest(chunk().append_column("text", chunk()["image"][::-1]))
        for option in ("id", "like"):
            expected = store.search("text", columns="*", **{option: 3}).to_pylist()
            assert cli.rows("query", f"--{option}", 3, "--modality", "text") == expected
            assert cli.rows("query", f"--{option}", 3) != expected
    assert "leave out --modality" in cli("query", "--image", "q.npy", "--modality", "text", ok=False).stderr


def test_explain_shows_the_plan_in_place_of_the_hits(stocked, cli, files):
    [plan] = cli.rows("query", "--image", "q.npy", "-k", 3, "--label", "bee", "--explain")
    assert (plan["plan"], plan["candidates"], plan["hits"]) == ("sketches", 13, 6)
    table = cli("query", "--id", 0, "--rank", "cosine", "--exact", "--explain").stdout
    assert [line.split() for line in table.splitlines()[2:4]] == [["plan", "exact"], ["needs_file", "true"]]


def test_upgrade_makes_a_missing_index_folder(stocked, cli, path):
    [folder] = (own for own in path.parent.glob("*index*") if own.is_dir())
    shutil.rmtree(folder)
    assert cli("upgrade").stdout == "The store is already in the current format. Its index is current.\n"
    assert any(folder.iterdir())


def test_image_reaches_a_lone_modality_of_another_name(store, cli, files):
    store.ingest(chunk().rename_columns({"image": "embedding"}))
    result = cli("query", "--image", "q.npy", "--format", "csv")
    assert "'embedding'" in result.stderr
    assert len(result.stdout.splitlines()) == 21
    assert "no modality 'text'" in cli("query", "--text", "q.npy", ok=False).stderr
    assert cli.rows("classify", "--image", CENTRES[1].tolist(), "-k", 1)[0]["label"] == "bee"


def test_the_label_commands_print_what_the_methods_return(store, cli, tmp_path):
    store.ingest(chunk(label=["cat", None, *(CLASSES[number % 3] for number in range(2, 40))]))
    np.save(tmp_path / "query.npy", CENTRES[1])
    assert cli.rows("classify", "--image", "query.npy", "-k", 1)[0]["label"] == "bee"
    assert [(row["id"], row["suggested"]) for row in cli.rows("audit")] == [(0, "ant")]
    assert [(row["id"], row["suggested"]) for row in cli.rows("suggest")] == [(1, "bee")]
    assert cli.rows("duplicates", "--modality", "image", "--radius", 0.1) == store.duplicates("image", 0.1).to_pylist()


def test_stored_text_stays_text_in_every_format(store, cli):
    texts = ["=1+1", 'a "b",\nc', "\x1b[31mred", "007"]
    store.ingest(chunk(rows=4, id=[2**53 + 1, 1, 2, 3], note=texts))
    query = "SELECT id, note FROM hashdb_items"
    assert cli.rows("sql", query)[0] == {"id": 2**53 + 1, "note": "=1+1"}
    rows = list(csv.reader(io.StringIO(cli("sql", query, "--format", "csv").stdout)))
    assert [note for _, note in rows[1:]] == ["'=1+1", *texts[1:]]
    cells = [line.split(maxsplit=1) for line in cli("sql", query).stdout.splitlines()[2:]]
    assert cells == [[str(2**53 + 1), "=1+1"], ["1", r'a "b",\nc'], ["2", r"\x1b[31mred"], ["3", "007"]]


def test_sql_prints_any_type_and_no_rows(stocked, cli):
    query = "SELECT sum(id) AS s, 1 AS s, 'nan'::DOUBLE AS n, DATE '2020-01-02' AS d, "
    query += "'a'::BLOB AS b, {'x': [1.5]} AS o FROM hashdb_items"
    assert cli.rows("sql", query) == [
        {"s": 780, "s_1": 1, "n": None, "d": "2020-01-02", "b": "YQ==", "o": {"x": [1.5]}}
    ]
    assert cli.rows("sql", "SELECT 'infinity'::DATE AS d") == [{"d": "infinity"}]
    assert cli.rows("sql", "FROM hashdb_items LIMIT 0") == []
    assert cli("sql", "FROM hashdb_items LIMIT 0").stdout.split()[:3] == ["id", "round", "year"]


def test_no_number_is_printed_as_another(stocked, cli):
    query = "SELECT 1234567890123456789.25 AS long, 1.50 AS short, '-inf'::DOUBLE AS low"
    assert cli("sql", query, "--format", "csv").stdout.splitlines()[1] == "1234567890123456789.25,1.5,-inf"
    assert cli("sql", query).stdout.split()[-3:] == ["1234567890123456789.25", "1.5", "-inf"]
    assert cli.rows("sql", query) == [{"long": "1234567890123456789.25", "short": 1.5, "low": None}]


def test_the_environment_names_the_store_and_the_kernel(stocked, path):
    result = CliRunner().invoke(main, ["info"], env={"HASHDB_DB": str(path), "HASHDB_KERNEL": "numpy"})
    assert result.output.split()[-2:] == ["kernel", "numpy"]


@pytest.mark.parametrize("name", main.commands)
def test_each_commands_help_has_an_example(name):
    assert f"Example:\n    hashdb {name}" in CliRunner().invoke(main, [name, "--help"]).output


@pytest.mark.parametrize(
    ("arguments", "unused"),
    [
        (["--help"], {"duckdb", "numpy", "pyarrow"}),
        (["query", "--image", "q.npy"], {"scipy", "pandas", "pyarrow.compute", "torch", "PIL", "fastapi", "pyspark"}),
        (["ingest", "b.parquet"], {"torch", "PIL", "fastapi", "pyspark", "matplotlib"}),
    ],
)
def test_a_command_imports_only_what_it_uses(stocked, path, tmp_path, files, arguments, unused):
    command = [sys.executable, "-X", "importtime", "-m", "hashdb.cli", *arguments, "--db", path]
    result = subprocess.run(
        command[:-2] if "--help" in arguments else command, capture_output=True, text=True, cwd=tmp_path, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & unused
