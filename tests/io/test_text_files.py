"""CSV, JSON and other text, as people, Windows and spreadsheets save it."""

import base64
import bz2
import csv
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
    as_read,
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
from hashdb.io import files
from hashdb.io.batches import VECTOR, checked
from hashdb.io.hints import ColumnOptions, Hints, TextFormat
from hashdb.schema import ABSENT

WIDE_CSV = WIDE.to_csv(index=False)
SUMS = ",".join(map(str, VECTORS.sum(axis=0).round(3)))
MEANS = ",".join(map(str, VECTORS.mean(axis=0).round(2)))
KEYED = {row["id"]: {"label": row["label"], "image": row["image"]} for row in ROWS}
SAME = {
    "title.csv": "Tree samples,,\n,,\n" + CSV,
    "details.csv": "Exported,2024-03-01\nBy,a script\n\n" + CSV,
    "comments.csv": "# exported by a script, on Monday\n# model: demo\n" + CSV,
    "numpy_header.csv": "# " + WIDE_CSV,
    "groups.csv": ",,Features,,,,,,,\n" + WIDE_CSV,
    "total.csv": f"{WIDE_CSV}Total,,{SUMS}\n",
    "total_without_ids.csv": WIDE.drop(columns="id").to_csv(index=False) + f"Grand total,{SUMS}\n",
    "total_and_mean.csv": f"{WIDE_CSV}Total,,{SUMS}\nMean:,,{MEANS}\n",
    "total_in_german.csv": f"{WIDE_CSV}Summe,,{SUMS}\n".replace(",", ";").replace(".", ","),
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
    "keyed.json": json.dumps(KEYED, indent=1),
    "keyed_twice.json": json.dumps(dict(enumerate(ROWS))),
    "keyed_inside.json": json.dumps({"model": "demo", "items": KEYED}),
    "keyed_lines.jsonl": json_lines({key: row} for key, row in KEYED.items()),
    "pandas.json": FRAME.to_json(),
    "pandas_split.json": FRAME.to_json(orient="split"),
    "pandas_wide.json": WIDE.to_json(),
    "pandas_index.json": WIDE.drop(columns="id").to_json(orient="index"),
    "empty_key.json": json.dumps([{"": row["id"]} | row for row in ROWS]),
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
    assert assert_reads(file, format=TextFormat(encoding))["note"][0] == word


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


@pytest.mark.parametrize(
    ("name", "form", "vectors"),
    [("a.csv", "%g", VECTORS), ("a.csv", "%d", np.rint(VECTORS * 9)), ("a.txt", "%.18e", VECTORS)],
)
def test_a_last_column_of_classes_is_not_silently_part_of_the_vector(tmp_path, name, form, vectors):
    np.savetxt(
        file := tmp_path / name, table := np.c_[vectors, np.arange(12) % 3], form, " " if name == "a.txt" else ","
    )
    with pytest.raises(hashdb.InputError, match=r"no header.*0\.\.\.8"):
        as_read(file)
    assert_reads(file, ["0", "1", "2"] * 4, vectors, asked=ColumnOptions(label_column="8"))
    assert_reads(file, None, table, asked=ColumnOptions(modalities={"vector": "0...8"}))


@pytest.mark.parametrize("top", ["# made by a script, on Monday", "{}", "# {}"])
def test_numbers_between_spaces_may_have_a_comment_or_a_header(tmp_path, top):
    table = WIDE.drop(columns="label") if "{}" in top else pd.DataFrame(VECTORS)
    text = top.format(" ".join(map(str, table.columns))) + "\n" + table.to_csv(index=False, header=False, sep=" ")
    assert_reads(file := write(tmp_path / "a.txt", text), None)
    assert as_read(file).column_names[-1] == VECTOR + ("image" if "{}" in top else "vector")


def test_a_long_integer_between_spaces_is_not_rounded(tmp_path):
    ids = [2**60 + row for row in range(12)]
    file = write(tmp_path / "a.txt", pd.DataFrame(VECTORS).assign(id=ids).to_csv(index=False, header=False, sep=" "))
    assert as_read(file, asked=ColumnOptions(id_column="8"))["id"].to_pylist() == ids


@pytest.mark.parametrize("place", [0, 1, 10])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_heading_may_be_wrapped(tmp_path, place, separator):
    (frame := WIDE.copy()).insert(place, "Weight\n(kg)", 5)
    file = write(tmp_path / "a.csv", "Trees\n" + frame.to_csv(index=False, sep=separator))
    assert assert_reads(file) == {"Weight\n(kg)": [5] * 12}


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


def stock_sheet(folder, other, stock, separator):
    FRAME[:2].assign(stock=[stock, "45"], weight=other).to_csv(folder / "a.csv", index=False, sep=separator)
    return folder / "a.csv"


@pytest.mark.parametrize(
    ("other", "stock", "separator", "decimal", "expected"),
    [
        ("0,5", "1.200", ";", None, 1200),
        ("0,5", "1.200,5", ";", None, 1200.5),
        ("0.5", "1.200", ";", None, 1.2),
        ("x", "1.200", ",", None, 1.2),
        ("x", "1.200", ";", ",", 1200),
        ("x", "1.200", ";", ".", 1.2),
        ("0.5", "1.200", ",", ",", 1200),
        ("x", "1,200", ",", ",", 1.2),
        ("x", "1,200", ",", ".", 1200),
        ("x", "1,200.5", "\t", ".", 1200.5),
    ],
)
def test_the_file_or_the_option_settles_the_decimal_mark(tmp_path, other, stock, separator, decimal, expected):
    file = stock_sheet(tmp_path, other, stock, separator)
    assert as_read(file, format=TextFormat(decimal=decimal))["stock"].to_pylist() == [expected, 45]


@pytest.mark.parametrize(("other", "separator"), [("x", ";"), ("x", "\t"), ("0,5", ",")])
def test_a_point_that_could_mark_thousands_is_refused(tmp_path, other, separator):
    with pytest.raises(hashdb.InputError, match=r"'stock', 1.200 could be 1.2 or 1200. Pass decimal="):
        as_read(stock_sheet(tmp_path, other, "1.200", separator))


@pytest.mark.parametrize("last", [f"mean,,9,{MEANS.partition(',')[2]}", f"total,oak,{SUMS}", f"median,,{MEANS}"])
def test_a_last_row_that_is_no_total_is_refused_among_numeric_ids(tmp_path, last):
    with pytest.raises(hashdb.InputError, match=f"the row '{last.split(',')[0]}' at its end looks like a total"):
        as_read(write(tmp_path / "a.csv", WIDE_CSV + last))


@pytest.mark.parametrize(("text", "units"), [(WIDE_CSV, "-,-" + ",mm" * 8), (CSV, "no.,kind,[m/s]")])
def test_a_row_of_units_is_named(tmp_path, text, units):
    with pytest.raises(hashdb.InputError, match=r"line 2, .* looks like a row of units"):
        as_read(write(tmp_path / "a.csv", text.replace("\n", f"\n{units}\n", 1)))


def test_a_first_item_without_numbers_is_no_row_of_units(tmp_path):
    read = as_read(write(tmp_path / "a.csv", "id,text,year\na,one,unknown\nb,two,1990\nc,three,1991\n"))
    assert read["year"].to_pylist() == ["unknown", "1990", "1991"]


@pytest.mark.parametrize(("line", "place"), [("```json", 0), ("# by a script", 0), ("// more", 5), ("```", 12)])
@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_a_line_that_is_not_json_is_shown(tmp_path, line, place, suffix):
    text = f"{json_lines(ROWS[:place])}{line}\n{json_lines(ROWS[place:])}"
    with pytest.raises(hashdb.InputError, match=f"line {place + 1} has '{line}', which is not JSON"):
        as_read(write(tmp_path / f"a.{suffix}", text))


WORDS = ["the", "id", "image", "text", "label", "007", *"abcdef"]
BY_WORD = dict(zip(WORDS, VECTORS.tolist(), strict=True))


@pytest.mark.parametrize(
    ("content", "others"),
    [
        (BY_WORD, {}),
        ({word: [vector] for word, vector in BY_WORD.items()}, {}),
        ([{word: BY_WORD[word]} for word in sorted(WORDS)], {}),
        ({"model": "demo", "vectors": BY_WORD}, {}),
        ({word: {"clip": vector} for word, vector in BY_WORD.items()}, {}),
        ({"clip": BY_WORD, "year": dict.fromkeys(WORDS, 1990)}, {"year": 1990}),
        (
            {
                "embedding_dict": BY_WORD,
                "text_id_to_ref_doc_id": dict.fromkeys(WORDS, "book"),
                "metadata_dict": {word: {"page": 3, "id": 1} for word in WORDS},
            },
            {"ref_doc_id": "book", "page": 3, "id_": 1},
        ),
    ],
)
def test_an_object_has_an_item_for_each_key(tmp_path, content, others):
    rows = as_read(write(tmp_path / "a.json", json.dumps(content))).to_pylist()
    assert {row.pop("id"): row.popitem()[1] for row in rows} == dict(
        zip(WORDS, np.float32(VECTORS).tolist(), strict=True)
    )
    assert rows == [{"labels": []} | others] * 12


@pytest.mark.parametrize(
    "row",
    [
        {"image": ROWS[0]["image"], "text": ROWS[1]["image"]},
        {"embedding": ROWS[0]["image"]},
        {"name": "x", "clip": ROWS[0]["image"], "a": {"k": 1}, "b": {"k": 2}},
    ],
)
def test_an_object_that_is_one_item_stays_one(tmp_path, row):
    assert as_read(write(tmp_path / "a.json", json.dumps(row)))["id"].to_pylist() == [0]


def test_an_object_may_be_larger_than_a_row(tmp_path):
    text = json.dumps(BY_WORD).replace("], ", "]," + " " * (limits.MAX_LINE_BYTES // 8))
    assert as_read(write(tmp_path / "a.json", text))["id"].to_pylist() == WORDS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(BY_WORD).replace('"b"', '"a"'), "the key 'a' is repeated"),
        (json.dumps(BY_WORD | {"f": [0.5, 1.5]}), "id 'f'.* 2 values, where 8"),
        (pd.DataFrame(VECTORS).to_json(), "outer keys or its inner ones"),
    ],
    ids=["repeated", "ragged", "square"],
)
def test_a_doubtful_object_is_refused(tmp_path, text, message):
    with pytest.raises(hashdb.InputError, match=message):
        as_read(write(tmp_path / "a.json", text))


def test_the_values_of_an_empty_key_are_kept(tmp_path):
    file = write(tmp_path / "a.jsonl", json_lines(row | {"": 7} for row in ROWS))
    assert assert_reads(file) == {"unnamed": [7] * 12}


def test_a_graphs_nodes_are_integer_ids(tmp_path):
    lines = "".join(f"{node} {joined(' ')(vector)}\n" for node, vector in enumerate(VECTORS))
    assert_reads(write(tmp_path / "a.emb", "12 8\n" + lines), None)


@pytest.mark.parametrize("words", [['"', '"elm"'], ['"elm"', "oak"], ['"', '"'], ['"so" he said', '5" disk']])
@pytest.mark.parametrize("header", ["word\tkind\n", ""])
def test_quotation_marks_in_the_projectors_files_are_text(tmp_path, words, header):
    words = [*words, *"abcdefghij"]
    file = write(tmp_path / "metadata.tsv", header + "".join(word + "\tx" * bool(header) + "\n" for word in words))
    assert pa.Table.from_batches(files.open_file(file, Hints(beside=True)).batches)[0].to_pylist() == words


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("first", ['"elm"', "two\nlines", "a\tb"])
def test_a_tsv_that_a_program_quoted_is_unquoted(tmp_path, first, quoting):
    words = [first, *"abcdefghijk"]
    pd.DataFrame({"word": words, "n": 1}).to_csv(tmp_path / "a.tsv", sep="\t", index=False, quoting=quoting)
    assert (
        pa.Table.from_batches(files.open_file(tmp_path / "a.tsv", Hints(beside=True)).batches)[0].to_pylist() == words
    )


def test_an_index_of_words_is_kept_though_it_has_no_name(tmp_path):
    frame = FRAME.set_axis(WORDS)
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    for given in (frame, tmp_path / "a.csv", tmp_path / "a.parquet"):
        assert assert_reads(given) == {"index": WORDS}
    days = pd.date_range("2024-03-01", periods=12)
    assert assert_reads(FRAME.set_index([days, days.to_period()])) == {
        "index": list(days),
        "index_": list(map(str, days.date)),
    }


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, (["ash"], 11, "n0")), ({"clear_blanks": True}, ([], None, None))],
    ids=["left", "cleared"],
)
def test_a_blank_cell_leaves_the_stored_value_unless_it_is_to_clear_it(tmp_path, options, kept):
    text = "id,label,stock,note\n0,,99,\n1,oak, ,new\n2,\\N,NULL,\\N\n3,elm,#N/A,NA\n"
    (store := stocked()).update(write(tmp_path / "a.csv", text), **options)
    assert [list(row.values())[1:] for row in store.get(range(4), columns=["labels", "stock", "note"]).to_pylist()] == [
        [kept[0], 99, kept[2]],
        [["oak"], kept[1], "new"],
        [[], None, None],
        [["elm"], None if options else 13, "NA"],
    ]


def test_a_real_null_clears_the_stored_value(tmp_path):
    (store := stocked()).update(pd.DataFrame({"id": [0, 1], "label": [None, "elm"], "stock": [np.nan, 5]}))
    store.update(write(tmp_path / "a.csv", "id,stock\n2,NULL\n"))
    assert column(store, "stock")[:4] == [None, 5, None, 13]
    assert_holds(store, [None, *LABELS[1:]])


def test_blank_cells_of_a_run_are_absent_only_together(tmp_path):
    text = f"id,label_0,label_1,{','.join(WIDE.columns[2:])}\n0,oak,,{SUMS}\n1,,{',' * 8}\n"
    source = files.open_file(write(tmp_path / "a.csv", text), hints := Hints(changes=True))
    [batch] = checked(source, hints.asked, hints.context, whole_items=False)[1]
    assert batch[ABSENT].to_pylist() == [[], ["labels"]]
    assert batch[VECTOR + "image"].is_null().to_pylist() == [False, True]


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
        ("a.json", '{"0": {"stock": 1200}, "1": {"stock": 45}, "2": {"note": "x"}}'),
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
        ("a.csv", "id,stock\n0,5\n,6\n", "row 1 .*the id is missing"),
        ("a.csv", "id,stock\n0,1.200\n", "could be 1.2 or 1200"),
        ("a.csv", "id;stock\n0;1,200\n", "'stock'.*'1,200'"),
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
