"""CSV, JSON and other text, as people, Windows and spreadsheets save it."""

import base64
import bz2
import gzip
import json
import lzma
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from trees import (
    CSV,
    FRAME,
    LABELS,
    ROWS,
    VECTORS,
    WIDE,
    assert_holds,
    assert_reads,
    column,
    joined,
    json_lines,
    new_store,
    printed,
    stocked,
    write,
)

import hashdb
from hashdb import limits

WIDE_CSV = WIDE.to_csv(index=False)
SUMS = ",".join(map(str, VECTORS.sum(axis=0).round(3)))
SAME = {
    "title.csv": "Tree samples,,\n,,\n" + CSV,
    "details.csv": "Exported,2024-03-01\nBy,a script\n\n" + CSV,
    "comments.csv": "# exported by a script, on Monday\n# model: demo\n" + CSV,
    "numpy_header.csv": "# " + WIDE_CSV,
    "groups.csv": ",,Features,,,,,,,\n" + WIDE_CSV,
    "total.csv": f"{WIDE_CSV}Total,,{SUMS}\n",
    "total_without_ids.csv": WIDE.drop(columns="id").to_csv(index=False) + f"Grand total,{SUMS}\n",
    "spaced.csv": CSV.replace(',"', ', "').replace("id,label,", "id, label, "),
    "minus.csv": WIDE_CSV.replace("-", "\N{MINUS SIGN}"),
    "minus_in_cells.csv": CSV.replace("-", "\N{MINUS SIGN}"),
    "bars.csv": printed(joined("|")).to_csv(index=False, sep=";"),
    "bare.csv": printed(joined(",")).to_csv(index=False),
    "nested.csv": printed(joined(", ", "[[", "]]")).to_csv(index=False),
    "decimal_commas.csv": printed(joined(" ", "[", "]")).to_csv(index=False, sep=";").replace(".", ","),
    "commas_twice.csv": printed(lambda v: joined("|")(v).replace(".", ",").replace("|", ", ")).to_csv(index=False),
    "postgres.csv": printed(joined(",", "{", "}")).to_csv(index=False),
    "spreadsheet.txt": FRAME.to_csv(index=False, sep="\t"),
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.jsonl.xz": lzma.compress(json_lines(ROWS).encode()),
    "a.jsonl.zst": pa.compress(json_lines(ROWS).encode(), "zstd", asbytes=True),
    "array.json": json.dumps(ROWS, indent=1),
    "lines.json": json_lines(ROWS),
    "answer.json": json.dumps({"model": "demo", "data": ROWS}),
    "columns.json": json.dumps(FRAME.to_dict("list")),
    "quoted.jsonl": json_lines(row | {"image": list(map(str, row["image"]))} for row in ROWS),
    "bom.jsonl": "\ufeff" + json_lines(ROWS).replace("\n", "\r\n"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_gives_the_clean_files_items(tmp_path, name):
    assert assert_reads(write(tmp_path / name, SAME[name])) == {}


def test_a_zip_of_one_file_is_read(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv.zip", index=False)
    assert_reads(tmp_path / "a.csv.zip")


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "café"), ("cp1251", "красный клён"), ("cp932", "赤い葉です"), ("utf-16", "盒")]
    + [(wide, "plain") for wide in ("utf-16-le", "utf-16-be", "utf-32-le")],
)
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl.gz"])
def test_text_that_is_not_utf8_is_refused_until_its_encoding_is_named(tmp_path, name, encoding, word):
    frame = FRAME.assign(note=[word] + ["n"] * 11)
    lines = frame.to_json(orient="records", lines=True, force_ascii=False)
    content = frame.to_csv(index=False).encode(encoding) if name == "a.csv" else gzip.compress(lines.encode(encoding))
    file = write(tmp_path / name, content)
    with pytest.raises(hashdb.InputError, match=f'{name}: it is not utf-8 text.*encoding="cp1252"'):
        assert_reads(file)
    assert assert_reads(file, encoding=encoding)["note"][0] == word


def test_ingest_add_and_update_take_an_encoding(tmp_path):
    rows = FRAME.assign(note="café").to_csv(index=False).encode("cp1252")
    assert new_store().ingest(write(tmp_path / "a.csv", rows), encoding="cp1252").rows == 12
    (store := new_store()).add(tmp_path / "a.csv", encoding="cp1252")
    store.update(write(tmp_path / "b.csv", "id,note\n1,клён\n".encode("cp1251")), encoding="cp1251")
    assert column(store, "note")[:2] == ["café", "клён"]


@pytest.mark.parametrize("encoding", ["utf-9", "hex", 8])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(hashdb.InputError, match="encoding must name a text encoding"):
        new_store().ingest(write(tmp_path / "a.csv", CSV), encoding=encoding)


NOTES = ["x, y", 'He said, "hi", and left', "two\n lines, here", "ends, ", ", starts", ",", " lead", '"q"', None]


@pytest.mark.parametrize("separator", [",", ", ", ";  "])
def test_a_quoted_cell_is_exact_however_the_cells_are_spaced(tmp_path, separator):
    quoted = ['"' + (note or "").replace('"', '""') + '"' for note in NOTES] + ['5" disk']
    lines = [["id", "image", "note"], *([str(row), f'"{ROWS[row]["image"]}"', cell] for row, cell in enumerate(quoted))]
    (store := new_store()).ingest(write(tmp_path / "a.csv", "\n".join(map(separator.join, lines))))
    assert column(store, "note") == [*NOTES, '5" disk']


def test_a_quote_that_is_never_closed_does_not_swallow_the_rows_below(tmp_path):
    text = WIDE.assign(note=[*"abc", "open", *"efghijkl"]).to_csv(index=False).replace("open", '"open')
    with pytest.raises(hashdb.InputError, match=r"row 3 .* opens a quote at 'open.*never closes it"):
        new_store().ingest(write(tmp_path / "a.csv", text))
    assert new_store().ingest(write(tmp_path / "b.csv", text + '"\n,,\n'), dry_run=True).rows == 4


def test_a_very_long_row_loses_and_repeats_none_of_the_others(tmp_path):
    notes = ["a" * 300_000] * 10 + ["b" * 3_000_000, "c"]
    (store := new_store()).ingest(write(tmp_path / "a.csv", FRAME.assign(note=notes).to_csv(index=False)))
    assert_holds(store)
    assert column(store, "note") == notes


def test_rows_that_only_look_like_a_header_or_a_total_stay_rows(tmp_path):
    frame = FRAME.assign(id=[f"w{row}" for row in range(11)] + ["total"], label="image")
    frame.set_axis(["sku", "kind", "emb"], axis=1).to_csv(tmp_path / "a.csv", index=False)
    assert new_store().ingest(tmp_path / "a.csv", dry_run=True).rows == 12


def test_numbered_columns_are_a_header_and_other_numbers_are_not(tmp_path):
    pd.DataFrame(VECTORS).to_csv(tmp_path / "named.csv", index=False)
    np.savetxt(tmp_path / "bare.csv", VECTORS, delimiter=",")
    np.savetxt(tmp_path / "bare.txt", VECTORS)
    pd.DataFrame(VECTORS).to_csv(tmp_path / "german.csv", index=False, header=False, sep=";", decimal=",")
    for name in ("named.csv", "bare.csv", "bare.txt", "german.csv"):
        assert_reads(tmp_path / name, None)


@pytest.mark.parametrize(("frame", "separator"), [(FRAME, ","), (FRAME, "\t"), (WIDE, ",")])
def test_without_a_header_columns_are_named_by_their_place(tmp_path, frame, separator):
    text = frame.to_csv(index=False, header=False, sep=separator).replace("oak", r"\N")
    file, store = write(tmp_path / "a.csv", text), new_store()
    with pytest.raises(hashdb.InputError, match=r"no header.*id_column"):
        store.ingest(file)
    store.ingest(file, id_column=0, label_column=1)
    assert_holds(store, [None if label == "oak" else label for label in LABELS])


def test_a_last_column_of_classes_is_not_silently_part_of_the_vector(tmp_path):
    pd.DataFrame(VECTORS).assign(label=1).to_csv(tmp_path / "a.csv", index=False, header=False)
    with pytest.raises(hashdb.InputError, match="no header"):
        new_store().ingest(tmp_path / "a.csv")
    np.savetxt(tmp_path / "b.csv", np.c_[np.rint(VECTORS * 9), np.ones(12)], "%d", ",")
    report = (store := new_store()).ingest(tmp_path / "b.csv", dry_run=True)
    assert report.rows == 12 and 'label_column="8"' in report.notes[0]
    store.ingest(tmp_path / "b.csv", label_column=8)
    assert_holds(store, ["1"] * 12, np.rint(VECTORS * 9))


@pytest.mark.parametrize("first", ["", "12 8\n"])
def test_word_vectors_have_their_words_as_ids(tmp_path, first):
    words = ["the", "007", '"', ". . .", *"abcdefgh"]
    lines = "".join(f"{word} {joined(' ')(vector)} \n" for word, vector in zip(words, VECTORS, strict=True))
    (store := new_store()).ingest(write(tmp_path / "words.vec", first + lines))
    assert_holds(store, None, ids=words)
    with pytest.raises(hashdb.InputError, match="promises 13 vectors, but it has 12"):
        new_store().ingest(write(tmp_path / "cut.vec", "13 8\n" + lines))


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (lambda vector: str(list(np.array(vector))), "printed Python object"),
        (joined(", ", "tensor([", "], dtype=torch.float64)"), "printed Python object"),
        (lambda vector: base64.b64encode(np.float32(vector)).decode(), "base64"),
        (lambda vector: f"[{vector[0]} {vector[1]} {vector[2]} ... {vector[7]}]", r"'\.\.\.'"),
    ],
)
@pytest.mark.parametrize("chosen", [{"image": "vec"}, None])
def test_numbers_are_never_taken_for_words(tmp_path, form, cause, chosen):
    printed(form).assign(text="some words").to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(hashdb.InputError, match=f"'vec', row 0 .*{cause}"):
        new_store().ingest(tmp_path / "a.csv", modality=chosen)


@pytest.mark.parametrize("words", ["2024-03-01 12:00:00.5+01:00", "1, 2, 3, 4, 5, 6, 7, 8, go", "v1.2 or v1.3 or v1.4"])
def test_words_with_numbers_in_them_are_still_words(words):
    assert new_store().ingest({"text": [words]}, dry_run=True).roles == {"text": "modality text, encoded"}


def test_postgres_arrays_are_lists_of_labels(tmp_path):
    cells = ["{ash,old}", '{"a b",NULL}', "{}", r"\N"] * 3
    (store := new_store()).ingest(write(tmp_path / "a.csv", FRAME.assign(label=cells).to_csv(index=False)))
    assert_holds(store, [["ash", "old"], "a b", None, None] * 3)


@pytest.mark.parametrize(
    ("other", "stock", "expected", "noted"),
    [
        ("0,5", "1.200", 1200, True),
        ("0,5", "1.200,5", 1200.5, False),
        ("0.5", "1.200", 1.2, False),
        ("x", "1.200", 1.2, True),
    ],
)
def test_a_point_marks_thousands_where_the_file_has_decimal_commas(tmp_path, other, stock, expected, noted):
    FRAME[:2].assign(stock=[stock, "45"], weight=other).to_csv(tmp_path / "a.csv", index=False, sep=";")
    notes = (store := new_store()).ingest(tmp_path / "a.csv").notes
    assert column(store, "stock") == [expected, 45]
    assert any("thousands" in note for note in notes) == noted


def test_json_integers_past_64_bits_are_exact(tmp_path):
    columns = {"id": 2**63, "digest": 2**100, "huge": 2**200, "count": 2**63, "inner": {"n": 2**100}}
    rows = [ROWS[row] | columns for row in (0, 1)]
    rows[1] |= {"id": 2**63 + 1, "digest": 2**100 + 1, "count": -1}
    (store := new_store()).ingest(write(tmp_path / "a.jsonl", json_lines(rows)))
    assert column(store, "id") == [str(2**63), str(2**63 + 1)]
    assert column(store, "digest") == [2**100, 2**100 + 1]
    assert column(store, "count") == [2**63, -1]
    assert column(store, "huge")[0] == str(2**200)
    assert json.loads(column(store, "inner")[0]) == {"n": 2**100}


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_an_update_leaves_alone_the_keys_that_a_row_lacks(tmp_path, suffix):
    rows = [{"id": 0, "stock": 99.0}, {"id": 1, "Note": "new"}, {"id": 2, "label": "ash"}]
    rows += [{"id": 3, "label": None, "stock": None}]
    content = json_lines(rows) if suffix == "jsonl" else json.dumps(rows)
    (store := stocked()).update(write(tmp_path / f"a.{suffix}", content))
    assert [list(row.values())[1:] for row in store.get(range(4), columns=["labels", "stock", "note"]).to_pylist()] == [
        [["ash"], 99, "n0"],
        [["elm"], 11, "new"],
        [["ash"], 12, "n2"],
        [[], None, "n3"],
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id;stock\n0;1.200\n1;45\n"),
        ("a.csv", "id,stock\n0.0,1200\n1.0,45.0\n"),
        ("a.csv", "Exported by,a script\n\nid,stock\n0,1200\n1,45\nTotal,1245\n"),
        ("a.jsonl", '{"id": "0", "stock": "1200"}\n{"id": "1", "stock": "45"}'),
    ],
)
def test_an_update_as_a_spreadsheet_saves_it(tmp_path, name, content):
    (store := stocked()).update(write(tmp_path / name, content))
    assert column(store, "stock")[:3] == [1200, 45, 12]
    assert store.info()["metadata"]["stock"] == "BIGINT"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,stock\n0,5\n1,#DIV/0!\n", r"'stock'.*row 1 .*'#DIV/0!'"),
        ("a.csv", "id,stock\n0,5\n1,12 KG\n", r"'stock'.*row 1 .*'12 KG'"),
        ("a.csv", "0,elm\n1,oak\n", "no header"),
        ("a.jsonl", '{"id": 0, "note": "a"}\n{"id": 1, "Note": "b"}', "differ only in case"),
    ],
)
def test_a_doubtful_update_is_refused(tmp_path, name, content, message):
    with pytest.raises(hashdb.InputError, match=message):
        stocked().update(write(tmp_path / name, content))


def test_a_file_that_expands_past_the_limit_is_refused_before_its_end(tmp_path):
    zeros = bytes(limits.UNCHECKED_BYTES // 8)
    write(tmp_path / "a.csv.gz", gzip.compress(zeros) * 10 + b"the reader would fail here")
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("image.npy", zeros * 9)
    for name in ("a.csv.gz", "a.npz"):
        with pytest.raises(hashdb.InputError, match=f"{name}: it expands to more than 200 times"):
            new_store().ingest(tmp_path / name)


def test_a_stray_byte_is_refused_by_its_line(tmp_path):
    content = FRAME.assign(note="é" * 100_000).to_csv(index=False).encode() + b"\xe9"
    with pytest.raises(hashdb.InputError, match="line 14 has the byte 0xe9"):
        new_store().ingest(write(tmp_path / "a.csv", content))
