import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import CENTRES, bare, chunk, contents, pairs

import hashdb


def found(store, **options):
    return store.search("image", CENTRES[0], k=10**12, **options)["id"].to_pylist()


def test_a_deleted_item_is_gone_from_every_view_and_stays_gone(store, path):
    store.ingest(chunk())
    assert 3 in found(store)
    assert store.delete(np.array([3, 4, 3])) == 2
    store.ingest(chunk(100))
    for view in ("items", "labels", "codes", "features"):
        assert bare(path, f"FROM hashdb_{view} WHERE id IN (3, 4)") == []
    assert bare(path, "SELECT count(*) FROM hashdb_vectors") == [(78,)]
    assert set(found(store)) == set(found(hashdb.connect(path), rerank=99)) == {*range(40), *range(100, 140)} - {3, 4}
    store.verify()


def test_deleting_an_unknown_id_deletes_nothing(store):
    store.ingest(chunk())
    with pytest.raises(hashdb.InputError, match="id '07'"):
        store.delete([1, "07"])
    assert len(found(store)) == 40


def test_a_store_with_everything_deleted_still_works(store):
    store.ingest(chunk())
    store.delete(range(40))
    assert found(store) == found(store, rerank=5, columns="*") == []
    store.ingest(chunk(rows=3))
    assert sorted(found(store)) == [0, 1, 2]


def test_retrying_with_skip_gives_the_store_one_clean_ingest_would(store, path, tmp_path):
    with hashdb.connect(tmp_path / "clean.duckdb") as clean:
        clean.ingest(chunk())
        clean.ingest(chunk(100))
    store.ingest(chunk())
    report = store.ingest(pa.concat_tables([chunk(classes=6), chunk(100), chunk(100, classes=6)]), on_conflict="skip")
    assert (report.rows, report.skipped, report.new_classes) == (40, 80, [])
    assert store.ingest(chunk(100), on_conflict="skip").round is None
    assert contents(path) == contents(tmp_path / "clean.duckdb")


def test_replace_makes_a_new_item_from_the_last_row_with_that_id(store, path):
    store.ingest(chunk())
    report = store.ingest(chunk(rows=3, id=[5, 99, 5], year=[1, 2, 3]), on_conflict="replace")
    assert (report.rows, report.replaced) == (2, 1)
    assert bare(path, "FROM hashdb_items JOIN hashdb_labels USING (id) WHERE id = 5") == [(5, 2, 3, "cat")]
    assert 5 not in found(store, as_of=1)
    store.verify()


def test_updating_metadata_makes_no_round_and_is_seen_by_filters(store, path):
    store.ingest(chunk(tags=[["a"]] * 40))
    codes, order = contents(path)["codes"], found(store)
    assert found(store, where="year < 0") == []
    report = store.update(
        {"id": [2, 1], "label": ["cat", "bee"], "year": [-0.5, None], "tags": [["b"], []], "colour": ["red", "tan"]}
    )
    assert (report.round, report.updated) == (None, 2)
    assert bare(path, "FROM hashdb_items WHERE id IN (1, 2) ORDER BY id") == [
        (1, 1, None, [], "tan"),
        (2, 1, -0.5, ["b"], "red"),
    ]
    assert found(store, where="year < 0") == [2]
    assert contents(path)["codes"] == codes
    assert found(hashdb.connect(path)) == order
    store.verify()


def test_an_update_of_metadata_alone_is_remembered_as_metadata(store):
    store.ingest(chunk())
    store.update({"id": [0], "history": [list(range(9))]}, metadata="history")
    assert store.ingest(chunk(100, history=[list(range(9))] * 40)).roles["history"] == "metadata"


def test_new_labels_replace_an_item_from_its_kept_features(store, path):
    store.ingest(chunk(colour=["red"] * 40))
    features = contents(path)["features"]
    report = store.update({"id": [4, 0, 1], "label": ["cat", "fox", "bee"], "year": [1.5, 2, 3]})
    assert (report.round, report.replaced, report.new_classes) == (2, 2, ["fox"])
    rows = bare(path, "FROM hashdb_items JOIN hashdb_labels USING (id) WHERE id IN (0, 1, 4) ORDER BY id")
    assert rows == [(0, 2, 2, "red", "fox"), (1, 1, 3, "red", "bee"), (4, 2, 1.5, "red", "cat")]
    assert contents(path)["features"] == features
    by_class_bits = """SELECT label FROM hashdb_codes a, hashdb_codes b JOIN hashdb_labels USING (id)
        WHERE a.id = 4 AND b.id <> 4 GROUP BY label ORDER BY avg(hashdb_hamming(a.code[:1], b.code[:1])) LIMIT 1"""
    assert bare(path, by_class_bits) == [("cat",)]
    store.verify()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id": [1, 999], "year": [1, 2]}, "row 1 .*999 is not in the store"),
        ({"id": [1, 1], "year": [1, 2]}, "row 1 .*repeated"),
        ({"id": [1], "year": ["soon"], "label": ["fox"]}, "'year'"),
        ({"year": [1]}, "no column 'id'"),
        ({"id": [1]}, "nothing to set"),
    ],
)
def test_a_bad_update_changes_nothing(store, path, changes, message):
    store.ingest(chunk())
    before = contents(path)
    with pytest.raises(hashdb.InputError, match=message):
        store.update(changes)
    assert contents(path) == before


def test_new_labels_and_rebuild_need_kept_features(path, tmp_path):
    with hashdb.connect(path, keep_features=False) as store:
        store.ingest(chunk())
        for call in (
            lambda: store.update({"id": [0], "label": ["fox"]}),
            lambda: store.rebuild(tmp_path / "new.duckdb"),
        ):
            with pytest.raises(hashdb.InputError, match="kept features"):
                call()


def test_rebuild_trains_on_the_live_items_alone_and_leaves_the_old_store(store, path, tmp_path):
    store.ingest(chunk())
    store.ingest(chunk(100, classes=4))
    store.delete(range(120, 140))
    before, new = path.read_bytes(), tmp_path / "new.duckdb"
    assert store.rebuild(new, method="cph", bits=24).rows == 60
    assert path.read_bytes() == before
    with hashdb.connect(tmp_path / "fresh.duckdb", method="cph", bits=24) as fresh:
        fresh.ingest(pa.concat_tables([chunk(), chunk(100, classes=4)[:20]]))
    assert contents(new) == contents(tmp_path / "fresh.duckdb")
    hashdb.connect(new).ingest(chunk(rows=1, id=None))
    assert bare(new, "SELECT max(id) FROM hashdb_items") == [(140,)]
    for taken in (new, path):
        with pytest.raises(hashdb.InputError, match="already there"):
            store.rebuild(taken)


def test_ingest_takes_an_export_back_whole(store, path, tmp_path):
    odd = {
        "history": [list(range(9))] * 40,
        "short": [[1.0, 2.0], None] * 20,
        "label": ["x"] * 40,
        "distance": np.arange(40),
    }
    store.ingest(
        chunk(kind=chunk()["label"], **odd), label_column="kind", metadata="history", modality={"year": "short"}
    )
    store.ingest(chunk(100, classes=5, label=None, kind=[["ant", "bee"], []] * 20))
    with hashdb.connect(tmp_path / "back.duckdb") as back:
        for file in store.export(tmp_path / "out"):
            back.ingest(file)
    assert contents(tmp_path / "back.duckdb") == contents(path)
    with pytest.raises(hashdb.InputError, match="not an empty folder"):
        store.export(tmp_path / "out")


def test_exported_codes_work_in_faiss_as_they_are(path, tmp_path):
    faiss = pytest.importorskip("faiss")
    with hashdb.connect(path, bits=72) as store:
        store.ingest(chunk())
        store.delete(7)
        table = pq.read_table(store.export(tmp_path / "out"))
        codes = np.stack(table["hashdb_code"].to_numpy())
        index = faiss.IndexBinaryFlat(72)
        index.add(codes)
        distances, places = index.search(codes[:1], 39)
        theirs = dict(zip(table["id"].take(places[0]).to_pylist(), distances[0].tolist(), strict=True))
        assert theirs == {0: 0} | dict(pairs(store.search(id=0, k=99, rank="hamming")))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("UPDATE hashdb_entries SET hashdb_word0 = xor(hashdb_word0, 1) WHERE id = 105", "round 2: its codes"),
        ("UPDATE hashdb_weights SET bias = bias + 1 WHERE round = 2 AND output = 3", "round 2: its version"),
        ("DELETE FROM hashdb_weights WHERE round = 2", "round 2: its version"),
        ("UPDATE hashdb_weights SET weights = [1] WHERE round = 2 AND output = 3", "round 2: its version"),
        ("DELETE FROM hashdb_entries WHERE id = 105", "round 2: its items"),
        ("UPDATE hashdb_entries SET id = 1 WHERE id = 105", "round 2: an id"),
        ("UPDATE hashdb_entries SET labels = ['yak'] WHERE id = 105", "round 2: an item has a label"),
        ("DELETE FROM hashdb_vectors WHERE arrival = 45", "round 2: an item has lost its features"),
    ],
)
def test_verify_names_the_round_that_was_tampered_with(store, damage, message):
    store.ingest(chunk())
    store.ingest(chunk(100))
    store.verify()
    store.sql(damage)
    with pytest.raises(hashdb.StoreError, match=message) as caught:
        store.verify()
    assert "round 1" not in str(caught.value)


def test_the_sign_of_a_zero_is_not_damage(store):
    store.ingest(chunk(rows=1))
    assert len(store.sql("SELECT output FROM hashdb_weights WHERE bias = 0"))
    # In two steps, in case DuckDB skips an update to a value that compares equal.
    store.sql("UPDATE hashdb_weights SET bias = 'inf' WHERE bias = 0")
    store.sql("UPDATE hashdb_weights SET bias = '-0.0' WHERE isinf(bias)")
    store.verify()
