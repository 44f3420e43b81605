"""Every accepted form gives the store that a clean Parquet file gives."""

import datetime
import json

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from samples import bare, chunk, contents, matrix, saved
from trees import as_read

import hashdb
from hashdb.io import source

# Small whole numbers, which every numeric type holds exactly.
VECTORS = np.rint(matrix(chunk(rows=24)) * 4 + 60)
LABELS = [str(3 + row % 3) for row in range(24)]
CLEAN = chunk(rows=24, label=LABELS, image=pa.array(list(VECTORS)))
YEARS = CLEAN["year"].to_pylist()
FRAME = CLEAN.to_pandas()
WIDE = pd.concat([FRAME.drop(columns="image"), pd.DataFrame(VECTORS).add_prefix("image_")], axis=1)
CELLS = FRAME.assign(image=[str(row) for row in VECTORS.tolist()])


def changed(**columns):
    return pa.table({name: columns.get(name, CLEAN[name]) for name in CLEAN.column_names})


def image_as(kind):
    return changed(image=CLEAN["image"].cast(kind))


def written(name, write):
    def make(folder):
        write(folder / name)
        return folder / name

    return make


def text(name, content):
    return written(name, lambda path: path.write_bytes(content.encode()))


def parquet(table):
    return written("c.parquet", lambda path: pq.write_table(table, path))


def stream(path):
    with pa.ipc.new_stream(str(path), CLEAN.schema) as writer:
        writer.write_table(CLEAN)


def by_duckdb(path):
    connection = duckdb.connect()
    connection.register("clean", CLEAN)
    connection.execute(f"COPY clean TO '{path}'")


FORMS = {
    "large list": parquet(image_as(pa.large_list(pa.float64()))),
    "fixed-size list": parquet(image_as(pa.list_(pa.float32(), 12))),
    "float16": parquet(image_as(pa.list_(pa.float16()))),
    "float16 table": lambda _: image_as(pa.list_(pa.float16())),
    "uint8": parquet(image_as(pa.list_(pa.uint8()))),
    "decimals": lambda _: image_as(pa.list_(pa.decimal128(6, 1))),
    "tensor": lambda _: changed(image=pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS)),
    "sliced": lambda _: pa.concat_tables([CLEAN[5:], CLEAN, CLEAN[:3]]).combine_chunks()[19:43],
    "many chunks": lambda _: pa.concat_tables(CLEAN[row : row + 5] for row in range(0, 24, 5)),
    "reader": lambda _: CLEAN.to_reader(7),
    "dictionary labels": parquet(changed(label=CLEAN["label"].dictionary_encode())),
    "integer labels": lambda _: changed(label=[int(label) for label in LABELS]),
    "float labels": lambda _: changed(label=[float(label) for label in LABELS]),
    "padded labels": lambda _: changed(label=[f" {label} " for label in LABELS]),
    "listed labels": lambda _: changed(label=[[label, label, None, ""] for label in LABELS]),
    "string views": lambda _: changed(label=CLEAN["label"].cast(pa.string_view())),
    "small ids": lambda _: changed(id=CLEAN["id"].cast(pa.uint8())),
    "float ids": lambda _: changed(id=CLEAN["id"].cast(pa.float64())),
    "no ids": lambda _: CLEAN.drop_columns("id"),
    "headers": parquet(CLEAN.rename_columns(["ID", " Label ", "IMAGE", "year"])),
    "labels header": lambda _: CLEAN.rename_columns(["id", "labels", "image", "year"]),
    "pandas": lambda _: FRAME,
    "pandas wide": lambda _: WIDE,
    "pandas wide, columns shuffled": lambda _: WIDE[sorted(WIDE.columns)],
    "pandas index": lambda _: FRAME.set_index("id"),
    "pandas categories": lambda _: FRAME.astype({"label": "category"}),
    "pandas mixed labels": lambda _: FRAME.assign(label=[(3, 4.0, "5")[row % 3] for row in range(24)]),
    "pandas file, unnamed index": written("c.parquet", FRAME.set_axis(YEARS).to_parquet),
    "polars": lambda _: pl.from_arrow(CLEAN).with_columns(pl.col("label").cast(pl.Categorical)),
    "polars lazy": lambda _: pl.from_arrow(CLEAN).lazy(),
    "polars file": written(
        "c.parquet", pl.from_arrow(CLEAN).with_columns(pl.col("label").cast(pl.Categorical)).write_parquet
    ),
    "polars arrow": written(
        "c.arrow", pl.from_arrow(CLEAN).with_columns(pl.col("label").cast(pl.Categorical)).write_ipc
    ),
    "duckdb relation": lambda _: duckdb.from_arrow(CLEAN),
    "duckdb file": written("c.parquet", by_duckdb),
    "duckdb csv": written("c.csv", by_duckdb),
    "dict": lambda _: {"id": range(24), "label": LABELS, "image": np.asfortranarray(VECTORS, ">f8"), "year": YEARS},
    "dict of rows": lambda _: {
        "label": np.array(LABELS),
        "image": list(VECTORS.astype(">f4")),
        "year": np.array(YEARS, ">i8"),
    },
    "feather": written("c.FEATHER", lambda path: pyarrow.feather.write_feather(CLEAN, path)),
    "arrow stream": written("c.arrows", stream),
    "npz": written("c.npz", lambda path: np.savez(path, id=np.arange(24), label=LABELS, image=VECTORS, year=YEARS)),
    "odd name": written("it's a [1]*?.Parquet", lambda path: pq.write_table(CLEAN, path)),
    "csv": text("c.csv", WIDE.to_csv(index=False)),
    "csv with pandas' index": text("c.csv", WIDE.to_csv()),
    "csv cells": text("c [1].csv", CELLS.to_csv(index=False)),
    "csv of numpy cells": text("c.csv", FRAME.to_csv(index=False)),
    "csv float labels": text("c.csv", WIDE.astype({"label": float}).to_csv(index=False)),
    "csv listed labels": text("c.csv", CELLS.assign(label=[[label] for label in LABELS]).to_csv(index=False)),
    "csv with spaces": text("c.csv", WIDE.to_csv(index=False).replace(",", ", ")),
    "tsv": text("c.tsv", CELLS.to_csv(index=False, sep="\t")),
    "spreadsheet": text(
        "c.CSV",
        "\ufeff;;\r\n" + WIDE.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n\r\n") + ";" * 14 + "\r\n",
    ),
    "jsonl": text("year=1 [a]*.jsonl", FRAME.to_json(orient="records", lines=True)),
    "jsonl mixed labels": text(
        "c.jsonl", "\n".join(json.dumps(row | {"label": (3, ["4"], "5")[row["id"] % 3]}) for row in CLEAN.to_pylist())
    ),
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    hashdb.connect(folder / "clean.duckdb").ingest(saved(CLEAN, folder / "clean.parquet"))
    found = contents(folder / "clean.duckdb")
    assert found["items"] == [(row, 1, year) for row, year in enumerate(YEARS)]
    assert found["labels"] == list(enumerate(LABELS))
    assert found["features"] == [(row, "image", vector) for row, vector in enumerate(VECTORS.tolist())]
    return found


@pytest.mark.parametrize("form", FORMS)
def test_the_same_rows_in_any_form_are_read_alike(tmp_path, form):
    assert as_read(FORMS[form](tmp_path)) == as_read(CLEAN)


@pytest.mark.parametrize("form", ["sliced", "polars", "duckdb relation", "npz", "csv", "jsonl"])
def test_the_same_rows_in_any_form_give_the_same_store(store, path, tmp_path, expected, form):
    store.ingest(FORMS[form](tmp_path))
    assert contents(path) == expected


def test_a_chunk_read_in_many_batches_gives_the_same_store(store, path, tmp_path, expected, monkeypatch):
    monkeypatch.setattr(source, "READ_ROWS", 5)
    store.ingest(saved(CLEAN, tmp_path / "c.parquet"))
    assert contents(path) == expected


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_ids_that_pandas_saved_only_as_a_range_are_the_ids(store, path, tmp_path, suffix):
    frame = FRAME.drop(columns="id").set_axis(pd.RangeIndex(100, 148, 2, name="id"))
    getattr(frame, f"to_{suffix}")(tmp_path / f"c.{suffix}")
    store.ingest(tmp_path / f"c.{suffix}")
    assert bare(path, "SELECT id, year FROM hashdb_items") == list(zip(range(100, 148, 2), YEARS, strict=True))


@pytest.mark.parametrize(
    "ids",
    [
        [2**53 + 1, -(2**63), 2**63 - 1],
        ["007", "7", "8"],
        ["1", "2", str(2**64)],
        ["a b", "é", "'; --"],
        ["1.0", "2", "3"],
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_ids_come_back_exactly_as_given(store, tmp_path, ids, suffix):
    frame, file = CELLS[:3].assign(id=ids), tmp_path / f"c.{suffix}"
    frame.to_csv(file, index=False) if suffix == "csv" else frame.to_json(file, orient="records", lines=True)
    store.ingest(file)
    assert sorted(store.search("image", VECTORS[0])["id"].to_pylist()) == sorted(ids)
    assert len(store.search(id=ids[0])) == len(store.sql("FROM hashdb_similar(?)", [ids[0]])) == 2


def test_a_later_csv_keeps_the_text_columns_of_the_first(store, path, tmp_path):
    CELLS[:2].assign(id=["a", "b"], code=["x1", "x2"]).to_csv(tmp_path / "1.csv", index=False)
    CELLS[:2].assign(id=[1, 2], code=["1.50", "2"]).to_csv(tmp_path / "2.csv", index=False)
    store.ingest(tmp_path / "1.csv")
    store.ingest(tmp_path / "2.csv")
    assert bare(path, "SELECT id, code FROM hashdb_items WHERE round = 2") == [("1", "1.50"), ("2", "2")]


def test_csv_metadata_gets_a_type_only_where_nothing_is_lost(store, path, tmp_path):
    columns = {
        "zip": (["01234", "99999"], ["01234", "99999"]),
        "account": (["12345678901234567890123", "1"], ["12345678901234567890123", "1"]),
        "price": (["1.5", "NA"], [1.5, None]),
        "day": (["2020-01-02", ""], [datetime.date(2020, 1, 2), None]),
        "vague": (["01/02/2024", "03/04/2024"], ["01/02/2024", "03/04/2024"]),
        "grouped": (["1,234", "5,678"], ["1,234", "5,678"]),
        "phone": (["+15551234567", "+4930123"], ["+15551234567", "+4930123"]),
        "part": (["12E3", "7E1"], ["12E3", "7E1"]),
        "tiny": (["1e-05", "1.5E+03"], [0.00001, 1500]),
        "sold": (["TRUE", "false"], [True, False]),
        "country": (["NA", "DE"], ["NA", "DE"]),
    }
    CELLS[:2].assign(**{name: given for name, (given, _) in columns.items()}).to_csv(
        tmp_path / "c.csv", index=False, sep=";"
    )
    notes = store.ingest(tmp_path / "c.csv").notes
    assert [note.split("'")[1] for note in notes if "kept as text" in note] == [
        "zip",
        "account",
        "vague",
        "grouped",
        "phone",
    ]
    assert store.sql(f"SELECT {', '.join(columns)} FROM hashdb_items").to_pydict() == {
        name: kept for name, (_, kept) in columns.items()
    }


def test_rows_without_ids_are_numbered_on_through_later_rounds(store, path):
    store.ingest(chunk(rows=3, id=None))
    store.delete(2)
    store.ingest(chunk(rows=2, id=None))
    assert bare(path, "SELECT id FROM hashdb_items") == [(0,), (1,), (3,), (4,)]


@pytest.mark.parametrize("blank", [[1.0, None, float("nan"), 2.0], ["1", "", "  ", "2"], [[1], [], None, [2]]])
def test_null_nan_blank_and_empty_are_no_label(store, path, blank):
    store.ingest(chunk(rows=4, label=blank))
    assert bare(path, "FROM hashdb_labels") == [(0, "1"), (3, "2")]


@pytest.mark.parametrize(
    "cell",
    [
        '["a b", "c,d"]',
        "['a b', 'c,d']",
        "['a b' 'c,d']",
        "[a b, 'c,d']",
        "('a b', 'c,d')",
        "[np.str_('a b'), np.str_('c,d')]",
    ],
)
def test_a_csv_cell_may_list_several_labels(store, path, tmp_path, cell):
    CELLS[:2].assign(label=[cell, "e"]).to_csv(tmp_path / "c.csv", index=False)
    store.ingest(tmp_path / "c.csv")
    assert bare(path, "FROM hashdb_labels") == [(0, "a b"), (0, "c,d"), (1, "e")]


def test_doubtful_labels_are_pointed_out(store):
    store.ingest(chunk(rows=2, label=["cat", "dog"]))
    notes = " ".join(store.ingest(chunk(10, rows=3, label=["Cat", "NA", "cat|dog"])).notes)
    assert "'cat' and 'Cat'" in notes
    assert "'NA' is taken as a class" in notes
    assert "'cat|dog' is taken as one class" in notes


@pytest.mark.parametrize("spread", [False, True])
def test_a_multi_hot_matrix_needs_its_flag_once(store, path, spread):
    hot = np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0]])
    labels = {f"label_{place}": hot[:, place] for place in range(3)} if spread else {"labels": hot}
    with pytest.raises(hashdb.InputError, match="multi_hot=True"):
        store.ingest({"image": VECTORS[:3]} | labels)
    store.ingest({"image": VECTORS[:3]} | labels, multi_hot=True)
    store.ingest({"image": VECTORS[:1], "labels": hot[1:2].astype(bool)})
    assert bare(path, "FROM hashdb_labels") == [(0, "0"), (0, "2"), (1, "1"), (3, "1")]


def test_column_choices_are_remembered(store, path):
    def renamed(first):
        table = chunk(first, history=[list(range(9))] * 40, id=np.arange(40))
        return table.append_column("sku", [np.arange(first, first + 40)]).rename_columns(
            {"label": "kind", "image": "Emb"}
        )

    report = store.ingest(
        renamed(0), id_column="sku", label_column="kind", modality={"image": "emb"}, metadata="history"
    )
    assert report.roles == {
        "sku": "id",
        "kind": "labels",
        "Emb": "modality image",
        "id": "metadata",
        "year": "metadata",
        "history": "metadata",
    }
    assert hashdb.connect(path).ingest(renamed(100)).roles == report.roles
    assert list(store.info()["metadata"]) == ["id_", "year", "history"]


def test_lists_become_modalities_by_width_or_by_name(store):
    store.ingest(
        chunk(rows=2, text=[[True, False], None], Sound=[[0] * 8, [1] * 8], sizes=[[1] * 7, [2]], caption=["a", "b"])
    )
    info = store.info()
    assert info["modalities"] == {"image": {"width": 12}, "Sound": {"width": 8}, "text": {"width": 2}}
    assert info["metadata"] == {"year": "BIGINT", "sizes": "BIGINT[]", "caption": "VARCHAR"}


def test_a_row_may_lack_a_modality_without_shifting_the_others(store, path):
    store.ingest(
        chunk(rows=4, text=pa.array([[9.0] * 8, None, [1.0] * 8, None, [3.0] * 8], pa.list_(pa.float32(), 8))[1:])
    )
    assert bare(path, "SELECT id, vector[1] FROM hashdb_features WHERE modality = 'text' ORDER BY id") == [
        (1, 1),
        (3, 3),
    ]


def test_cph_takes_one_modality_and_says_how_to_choose(path):
    table = chunk(sound=chunk()["image"])
    with hashdb.connect(path, method="cph") as store:
        with pytest.raises(hashdb.InputError, match=r"one modality.*modality"):
            store.ingest(table)
        store.ingest(table, modality={"image": "sound"})
        assert list(store.info()["modalities"]) == ["image"]


def test_a_column_named_like_a_result_is_kept_with_a_note(store):
    report = store.ingest(chunk(rows=2, distance=[5, 6], Round=["a", "b"]))
    assert "'distance' is kept as 'distance_'" in report.notes[0]
    assert store.sql("SELECT round, round_, distance_ FROM hashdb_items").to_pylist()[1] == {
        "round": 1,
        "round_": "b",
        "distance_": 6,
    }


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        (pa.array([1], pa.int8()), [1000], "BIGINT"),
        ([1], [1.5], "DOUBLE"),
        ([2**53 + 1], [2.0], "BIGINT"),
        (pa.array([0.5], pa.float32()), [0.1], "DOUBLE"),
        (pa.array([-1], pa.int8()), pa.array([200], pa.uint8()), "BIGINT"),
        ([None], [7], "BIGINT"),
        ([7], [None], "BIGINT"),
        ([[1]], [[0.5]], "DOUBLE[]"),
        ([[]], [["a"]], "VARCHAR[]"),
        ([["a"]], [[]], "VARCHAR[]"),
    ],
)
def test_a_metadata_type_widens_without_loss(store, first, second, kind):
    store.ingest(chunk(0, rows=1, size=first))
    store.ingest(chunk(1, rows=1, SIZE=second, year=None, added=["x"]))
    assert store.info()["metadata"] == {"year": "BIGINT", "size": kind, "added": "VARCHAR"}
    assert (
        store.sql("SELECT size FROM hashdb_items ORDER BY id")[0].to_pylist()
        == pa.array(first).to_pylist() + pa.array(second).to_pylist()
    )


@pytest.mark.parametrize("name", ["c.parquet", "c.csv", "empty.csv", "c.jsonl", "blank.json"])
def test_an_empty_chunk_is_a_note_not_a_round(store, path, tmp_path, name):
    saved(CLEAN[:0], tmp_path / "c.parquet")
    (tmp_path / "c.csv").write_text("id,label,image\n")
    (tmp_path / "empty.csv").touch()
    (tmp_path / "c.jsonl").touch()
    (tmp_path / "blank.json").write_bytes("\ufeff \r\n".encode())
    report = store.ingest(tmp_path / name)
    assert report.round is None
    assert "no rows" in report.notes[0]
    assert not path.exists()


def test_json_strings_stay_as_written_unless_all_are_iso_dates(store, tmp_path):
    texts = {
        "part": "10-11-12",
        "word": "epoch",
        "at": "12:30",
        "key": "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11",
        "on": ["1-2-3"],
    }
    (tmp_path / "c.jsonl").write_text(json.dumps({"image": [1] * 8, "label": 2**70 + 1, "day": "2024-03-01"} | texts))
    assert store.ingest(tmp_path / "c.jsonl").new_classes == [str(2**70 + 1)]
    assert store.sql("SELECT * EXCLUDE (id, round) FROM hashdb_items").to_pylist() == [
        {"day": datetime.date(2024, 3, 1)} | texts
    ]


def test_boolean_labels_are_the_same_from_a_frame_and_from_its_csv(store, tmp_path):
    frame = CELLS[:2].assign(label=[True, False])
    frame.to_csv(tmp_path / "c.csv", index=False)
    assert store.ingest(tmp_path / "c.csv").new_classes == ["false", "true"]
    assert store.ingest(FRAME[2:4].assign(label=[True, False])).new_classes == []


def test_a_column_that_was_metadata_never_stands_in_for_the_ids_or_labels(store, path, tmp_path):
    store.ingest(chunk(rows=3, sku=[2, 1, 0], kind=["a", "b", "c"]), id_column="sku", label_column="kind")
    store.update({"sku": [2], "label": ["sale"]})
    assert bare(path, "SELECT i.label, l.label FROM hashdb_items i JOIN hashdb_labels l USING (id) WHERE id = 2") == [
        ("sale", "a")
    ]
    with pytest.raises(hashdb.InputError, match="no column 'sku'"):
        store.update({"id": [0], "year": [1]})
    store.rebuild(tmp_path / "new.duckdb")
    assert contents(tmp_path / "new.duckdb")["items"] == contents(path)["items"]
