"""Other tools' tables: folders of Parquet, Hugging Face datasets, nested fields, and columns that change by chunk."""

import json
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import saved
from trees import (
    FRAME,
    LABELS,
    NAMES,
    NUMBERS,
    ROWS,
    VECTORS,
    as_read,
    assert_holds,
    column,
    json_lines,
    new_store,
    printed,
    write,
)

import hashdb

TABLE = pa.Table.from_pylist(ROWS)


def test_partition_folders_give_columns_to_a_folder_and_to_its_files(tmp_path):
    table = TABLE.append_column("zip", [["02134", None] * 6])
    pq.write_to_dataset(table, tmp_path / "set", partition_cols=["label", "zip"])
    (tmp_path / "set/_SUCCESS").touch()
    whole, parts = new_store(), new_store()
    assert whole.ingest(tmp_path / "set").rows == 12
    for file in sorted(tmp_path.glob("set/*/*/*.parquet")):
        parts.ingest(file, train="auto")
    for store in (whole, parts):
        assert_holds(store)
        assert column(store, "zip") == ["02134", None] * 6


def test_a_column_may_be_categorical_in_only_some_parts(tmp_path):
    pq.write_table(TABLE[:6], tmp_path / "0.parquet")
    FRAME[6:].astype({"label": "category"}).to_parquet(tmp_path / "1.parquet", index=False)
    (store := new_store()).ingest(tmp_path)
    assert_holds(store)


@pytest.mark.parametrize("mark", ["", "\N{BYTE ORDER MARK}"])
@pytest.mark.parametrize("quoting", [0, 1])
def test_csv_files_that_were_joined_end_to_end_are_one_table(tmp_path, mark, quoting):
    frame = FRAME.assign(image=[*map(json.dumps, VECTORS.tolist())])
    parts = (mark + part.to_csv(index=False, quoting=quoting) for part in (frame[:5], frame[5:]))
    (store := new_store()).ingest(write(tmp_path / "all.csv", "".join(parts)))
    assert_holds(store)


@pytest.mark.parametrize("log", ["_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/hoodie.properties"])
def test_a_table_whose_files_hold_deleted_rows_is_refused(tmp_path, log):
    pq.write_to_dataset(TABLE, tmp_path / "set", partition_cols=["label"])
    (tmp_path / "set" / log).parent.mkdir()
    (tmp_path / "set" / log).touch()
    for folder in ("", "set", "set/label=ash"):
        with pytest.raises(hashdb.InputError, match="deleted rows"):
            as_read(tmp_path / folder)


@pytest.mark.parametrize(
    "moments",
    [pa.array([datetime(9999, 12, 31), datetime(1, 1, 1), None]), pa.array([10**18 + 1, 0, None], pa.timestamp("ns"))],
    ids=["far", "fine"],
)
def test_int96_timestamps_keep_their_range_and_their_digits(tmp_path, moments):
    table = TABLE[:3].append_column("at", moments).append_column("all", pa.ListArray.from_arrays([0, 1, 2, 3], moments))
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert as_read(tmp_path / "a.parquet").select(["at", "all"]).to_pydict() == table.select(["at", "all"]).to_pydict()


def hugging_face(numbers, names, rows=slice(None), listed=False):
    feature = {"names": names, "_type": "ClassLabel"}
    features = {"label": {"feature": feature, "_type": "List"} if listed else feature}
    table = TABLE.set_column(1, "label", pa.array(numbers))[rows]
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


def test_class_numbers_become_names_however_each_chunk_numbers_them(tmp_path):
    store = new_store()
    store.ingest(saved(hugging_face([-1, *NUMBERS[1:]], NAMES, slice(4)), tmp_path / "a.parquet"))
    store.ingest(hugging_face(2 - NUMBERS, NAMES[::-1], slice(4, 8)))
    store.ingest(hugging_face([[0, 2]] * 11 + [None], NAMES, slice(8, 12), listed=True))
    assert_holds(store, [None, *LABELS[1:8], *[["ash", "oak"]] * 3, None])


def test_a_saved_dataset_is_read_without_its_caches(tmp_path):
    for name in ("data-00000-of-00001.arrow", "cache-1f.arrow"):
        with pa.ipc.new_stream(str(tmp_path / name), (table := hugging_face(NUMBERS, NAMES)).schema) as writer:
            writer.write_table(table)
    write(tmp_path / "state.json", json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    (store := new_store()).ingest(tmp_path)
    assert_holds(store)


def test_a_dataset_object_gives_its_selected_rows():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(ROWS).class_encode_column("label")
    (store := new_store()).ingest(dataset.shuffle(seed=0).filter(lambda row: row["id"] < 9))
    assert_holds(store, LABELS[:9], VECTORS[:9], range(9))


def spark_vector(vector, sparse):
    places = list(range(8))[::-1]
    stored = {"type": 0, "size": 8, "indices": places, "values": vector[places].tolist()}
    return stored if sparse else {"type": 1, "size": None, "indices": None, "values": vector.tolist()}


@pytest.mark.parametrize(
    "cells",
    [
        [str(vector) for vector in VECTORS.tolist()],
        [[vector] for vector in VECTORS.tolist()],
        VECTORS[:, :, None].tolist(),
        [spark_vector(vector, row % 2) for row, vector in enumerate(VECTORS)],
    ],
    ids=["printed", "1 x d", "d x 1", "spark"],
)
def test_a_vector_in_a_less_usual_type_is_found_before_words_are_encoded(tmp_path, cells):
    table = TABLE.set_column(2, "embedding", pa.array(cells)).append_column("text", [["some words"] * 12])
    (store := new_store()).ingest(saved(table, tmp_path / "a.parquet"))
    assert_holds(store)


def test_raw_numbers_are_not_called_a_corrupt_picture():
    with pytest.raises(hashdb.InputError, match="raw numbers"):
        new_store().ingest(printed(lambda vector: np.float32(vector).tobytes()), modality={"image": "vec"})


def test_nested_fields_are_chosen_by_a_dotted_name_and_remembered(tmp_path):
    points = [
        {"id": row["id"], "vector": {"image": row["image"]}, "payload": {"label": row["label"], "page": 7}}
        for row in ROWS
    ]
    first, store = write(tmp_path / "a.jsonl", json_lines(points[:6])), new_store()
    with pytest.raises(hashdb.InputError, match=r"columns are id, vector\.image, payload\.label"):
        store.ingest(first)
    store.ingest(first, modality={"image": "vector.image"}, label_column="payload.label")
    store.add(points[6:])
    store.update(write(tmp_path / "b.jsonl", json_lines([{"id": 0, "payload": {"label": "ash"}}, {"id": 1}])))
    assert_holds(store)
    assert column(store, "payload") == [{"page": 7}] * 12


@pytest.mark.parametrize("choice", ["a,b,c,d,e,f,g,h", "a...h", list("abcdefgh")])
def test_named_columns_can_be_one_modality(choice):
    frame = pd.DataFrame(VECTORS, columns=list("abcdefgh")).assign(label=LABELS)
    (store := new_store()).ingest(frame, modality={"image": choice})
    assert_holds(store)


@pytest.mark.parametrize("name", ["{}x{}", "pixel_{}_{}", "r{}c{}"])
def test_pixels_by_row_and_column_are_one_modality(name):
    pixels = np.tile(VECTORS, 10)
    frame = pd.DataFrame(pixels, columns=[name.format(row, place) for row in range(1, 9) for place in range(1, 11)])
    (store := new_store()).ingest(frame[sorted(frame.columns)])
    assert_holds(store, None, pixels)


@pytest.mark.parametrize(("name", "lengths"), [("related", range(8, 20)), ("input_ids", [16] * 12)])
def test_lists_of_ids_beside_a_vector_are_metadata(name, lengths):
    lists = [list(range(length)) for length in lengths]
    (store := new_store()).ingest(FRAME.assign(**{name: lists}))
    assert_holds(store)
    assert column(store, name) == lists


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([date(2024, 3, 1), datetime(2024, 3, 1, 5)], "mixes dates"),
        ([datetime(2024, 3, 1), datetime(2024, 3, 1, tzinfo=UTC)], "mixes dates"),
        ([date(2024, 3, 1), 5], "mixes dates"),
        ([timedelta(days=1), 5], "or numbers"),
        ({0: "ash", 1: "elm"}, "not one dict"),
        ({"ash", "elm"}, "not one set"),
    ],
)
def test_python_cells_that_arrow_would_change_are_refused(cells, message):
    with pytest.raises(hashdb.InputError, match=f"'seen'.*{message}"):
        as_read({"image": VECTORS[:2], "seen": cells})


def test_a_masked_value_is_null():
    assert as_read({"image": VECTORS[:2], "age": np.ma.masked_equal([7, -1], -1)})["age"].to_pylist() == [7, None]
    (store := new_store()).ingest(FRAME)
    masked = np.ma.masked_less(VECTORS, 0)
    for rows in ({"image": masked}, {"image": masked[0]}):
        with pytest.raises(hashdb.InputError, match="value 1 of the vector is null"):
            store.add(rows)
    with pytest.raises(hashdb.InputError, match="no nulls"):
        store.search("image", masked[0])


def test_python_integers_past_the_signed_range_are_unsigned():
    store = new_store()
    with pytest.raises(hashdb.InputError, match="past the signed 64-bit range"):
        store.add(ROWS[0] | {"id": 2**63 + 5})
    store.add(ROWS[0] | {"digest": 2**63 + 5})
    assert column(store, "digest") == [2**63 + 5]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"a": 1, "b": "x"}, {"b": "y", "a": 2}, [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]),
        ({"a": 1}, {"b": "y"}, [{"a": 1, "b": None}, {"a": None, "b": "y"}]),
        ({"a": None, "b": []}, {"a": 0.5, "b": [1]}, [{"a": None, "b": []}, {"a": 0.5, "b": [1]}]),
        ([{"a": 1}], [{"b": 2, "a": 0.5}], [[{"a": 1, "b": None}], [{"a": 0.5, "b": 2}]]),
        ([], ["x"], [[], ["x"]]),
        ([], [{"a": 1}], [[], [{"a": 1}]]),
        ([7], [], [[7], []]),
        ({}, {"a": 1}, [None, {"a": 1}]),
        (None, ["x"], [None, ["x"]]),
        (10001, "02134", ["10001", "02134"]),
        (10001, "SW1A 1AA", ["10001", "SW1A 1AA"]),
    ],
)
def test_a_later_chunk_is_not_refused_for_what_an_earlier_one_left_open(tmp_path, path, first, second, expected):
    store = new_store(path)
    store.ingest(write(tmp_path / "a.jsonl", json_lines(row | {"meta": first} for row in ROWS[:11])))
    store.search("image", VECTORS[0], columns="*")
    store.ingest(write(tmp_path / "b.jsonl", json_lines([ROWS[11] | {"meta": second}])))
    assert column(store, "meta")[10:] == store.get([10, 11])["meta"].to_pylist() == expected


def test_a_postcode_makes_a_csv_column_text_with_a_note_but_a_programs_string_does_not(tmp_path):
    FRAME[:6].assign(zip=10001).to_csv(tmp_path / "a.csv", index=False)
    FRAME[6:].assign(zip="02134").to_csv(tmp_path / "b.csv", index=False)
    (store := new_store()).ingest(tmp_path / "a.csv")
    with pytest.raises(hashdb.InputError, match="holds VARCHAR and the store holds BIGINT"):
        store.add(ROWS[6] | {"zip": "02134"})
    assert "is text from now on" in store.ingest(tmp_path / "b.csv").notes[0]
    assert column(store, "zip") == ["10001"] * 6 + ["02134"] * 6
