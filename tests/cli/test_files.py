"""Dry runs, and queries in any format. In this process, since it is not the process that is tested."""

import io
import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from hashdb.cli import main
from trees import CSV, FRAME, LABELS, VECTORS, WIDE, new_store, write

from hashdb.io import files, query_files, query_input
from hashdb.io.formats import unpacking

QUERY = VECTORS[4].tolist()


def run(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    new_store(path := tmp_path_factory.mktemp("made") / "hashdb.duckdb").ingest(FRAME.assign(stock=1))
    return path


@pytest.fixture
def in_store(made, tmp_path, monkeypatch):
    shutil.copy(made, tmp_path)
    monkeypatch.chdir(tmp_path)


def test_a_dry_run_shows_the_columns_and_classes_and_makes_no_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("matrix.npy", VECTORS)
    FRAME[["label"]].assign(zip="02134").to_csv("rows.csv", index=False)
    result = run("ingest", "matrix.npy", "--with", "rows.csv", "--dry-run")
    assert [line.split()[:5] for line in result.stdout.splitlines()[2:5]] == [
        ["label", "labels", "VARCHAR[]", "ash"],
        ["zip", "metadata", "VARCHAR", "02134"],
        ["vector", "modality", "vector", "FLOAT[8]", f"[{VECTORS[0, 0]},"],
    ]
    assert "12 rows from matrix.npy, 3 new classes ('ash', 'elm', 'oak')" in result.stdout
    assert "'zip' is kept as text" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["matrix.npy", "rows.csv"]


def test_a_dry_run_finds_what_the_store_would_refuse_and_leaves_its_bytes(in_store, made, tmp_path):
    FRAME.assign(label=["Ash", "elm.", *LABELS[2:]]).to_csv("a.csv", index=False)
    FRAME.assign(stock=False).to_csv("b.csv", index=False)
    assert "already stored" in run("ingest", "a.csv", "--dry-run").stderr
    assert "holds BOOLEAN" in run("ingest", "b.csv", "--dry-run", "--on-conflict", "replace").stderr
    result = run("ingest", "a.csv", "--dry-run", "--on-conflict", "replace")
    assert "2 new classes ('Ash', 'elm.'), 12 replaced" in result.stdout
    assert "'ash' and 'Ash'; 'elm' and 'elm.'" in result.stderr
    assert (tmp_path / "hashdb.duckdb").read_bytes() == made.read_bytes()


def binary(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


QUERIES = {
    "flat.json": json.dumps(QUERY),
    "nested.json": json.dumps([QUERY]),
    "object.json": json.dumps({"id": 1, "embedding": QUERY}),
    "answer.json": json.dumps({"data": [{"index": 0, "embedding": QUERY}]}),
    "row.csv": ",".join(map(str, QUERY)),
    "german.csv": ";".join(map(str, QUERY)).replace(".", ","),
    "downwards.csv": "\n".join(map(str, QUERY)),
    "spaces.txt": " ".join(map(str, QUERY)),
    "item.csv": FRAME[4:5].to_csv(index=False),
    "wide.csv": WIDE[4:5].to_csv(index=False),
    "item.parquet": binary(FRAME[4:5].to_parquet),
    "flat.npz": binary(lambda file: np.savez(file, QUERY)),
    "named.npz": binary(lambda file: np.savez(file, image=[QUERY], other=[VECTORS[0]])),
    "flat.npy": binary(lambda file: np.save(file, QUERY)),
}


@pytest.mark.parametrize("name", QUERIES)
def test_a_query_is_the_same_from_any_file_or_from_standard_input(tmp_path, name):
    file = write(tmp_path / name, QUERIES[name])
    for argument in (str(file), "-"):
        with query_files.from_argument(argument, io.BytesIO(file.read_bytes())) as query:
            assert query_input.matrix(query, "image", 8).tolist() == np.float32([QUERY]).tolist()


def test_the_command_takes_a_file_typed_json_and_standard_input(in_store, tmp_path):
    write(tmp_path / "q.csv", CSV)
    for value, expected in (("q.csv", list(range(12))), (json.dumps(QUERY), [4]), ("-", [4])):
        result = run("query", "--image", value, "-k", 1, "--rank", "cosine", "--format", "json", stdin=str(QUERY))
        assert [hit["id"] for hit in json.loads(result.stdout)] == expected
    assert new_store("hashdb.duckdb").search("image", "q.csv", 1, rank="cosine")["id"].to_pylist() == list(range(12))


@pytest.mark.parametrize("words", ["note 1 on elm", "[draft] 2 notes", "2024"])
def test_a_text_file_gives_its_words_and_not_its_name(tmp_path, words):
    for argument in (str(write(tmp_path / "q.txt", f"\ufeff{words}\n")), "-", words):
        with query_files.from_argument(argument, io.BytesIO(words.encode())) as query:
            assert query == words


def test_a_query_file_that_is_not_utf8_needs_the_option(in_store, tmp_path):
    content = write(tmp_path / "q.csv", FRAME[4:5].to_csv(index=False).encode("utf-16")).read_bytes()
    for value in ("q.csv", "-"):
        assert "as in --encoding cp1252" in run("query", "--image", value, stdin=content).stderr
        options = ("-k", 1, "--rank", "cosine", "--format", "json", "--encoding", "utf-16")
        assert json.loads(run("query", "--image", value, *options, stdin=content).stdout)[0]["id"] == 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF"])
def test_a_picture_on_standard_input_is_not_taken_for_text(kind):
    picture = pytest.importorskip("PIL.Image").new("RGB", (8, 8), "red")
    content = binary(lambda file: picture.save(file, kind))
    with query_files.from_argument("-", io.BytesIO(content)) as query:
        assert query == content


def test_an_unknown_label_gets_a_note_with_the_nearest(in_store):
    result = run("query", "--id", 0, "--label", "Elms", "--format", "json")
    assert (result.exit_code, result.stdout) == (0, "[]\n")
    assert "no label 'Elms'. The nearest are 'elm'" in result.stderr
    assert "no label 'x'" in run("query", "--id", 0, "--label", "x", "--label", "ash").stderr
    assert not run("query", "--id", 0, "--label", "elm", "--where", "stock = 0").stderr


def test_a_query_may_be_in_every_format_that_ingest_reads():
    assert set(query_input.SUFFIXES) == {*files.FORMATS, *unpacking.COMPRESSED}
