"""`sync` makes a store equal to its source, and `alter` changes its columns."""

import datetime
import signal
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from hashdb.cli import watch
from PIL import Image
from samples import CENTRES, bare, by_letters, by_words, chunk, contents, matrix, pairs, saved, sentences

import hashdb


def counts(report):
    return report.rows, report.updated, report.deleted, report.unchanged


def seen(store):
    items = store.sql("SELECT * EXCLUDE (round) FROM hashdb_items ORDER BY id").to_pylist()
    labels = store.sql("FROM hashdb_labels ORDER BY ALL").to_pylist()
    near = [
        sorted(pairs(store.search(name, query, 999, rank="cosine", exact=True)))
        for name, query in (("image", CENTRES[0]), ("text", "w1"))
    ]
    return items, labels, near


def test_after_random_edits_a_synced_store_is_as_a_fresh_one():
    random, options = np.random.default_rng(0), {"modality": {"text": "text"}, "encoder": {"text": by_words}}

    def cell(name):
        made = {
            "labels": [f"c{number}" for number in random.choice(4, random.integers(3), replace=False)],
            "text": f"w{random.integers(5)} w{random.integers(50)}",
            "price": float(random.integers(5)),
            "image": random.normal(size=12).tolist(),
        }
        return None if name in ("text", "price") and random.random() < 0.15 else made[name]

    names = ["labels", "text", "price", "image"]
    table, store = {f"id {row}": {name: cell(name) for name in names} for row in range(60)}, hashdb.connect(":memory:")
    for step in range(12):
        before = {own: dict(row) for own, row in table.items()} if step else {}
        for own in random.choice([*table], 3, replace=False):
            del table[own]
        for own, name in zip(random.choice([*table], 4 + 30 * (step == 6)), random.choice(names, 34), strict=False):
            table[own][name] = cell(name)
        table |= {f"id {random.integers(100)}": {name: cell(name) for name in names} for _ in range(4)}
        rows = pa.Table.from_pylist([{"id": str(own), **table[own]} for own in random.permutation([*table])])
        report = store.sync(rows, **options)

        def plain(row):
            return row | {"labels": sorted(row["labels"])}

        both = table.keys() & before.keys()
        changed = sum(plain(table[own]) != plain(before[own]) for own in both)
        assert counts(report) == (len(table) - len(both), changed, len(before) - len(both), len(both) - changed)
        if step % 4 == 3:
            (fresh := hashdb.connect(":memory:")).ingest(rows, **options)
            assert seen(store) == seen(fresh)
    store.verify()


def test_an_unchanged_source_writes_nothing_and_loads_no_model(store, path, tmp_path):
    file = saved(pa.table(sentences(50) | {"price": np.arange(50) / 2}), tmp_path / "rows.parquet")
    store.sync(file, encoder={"text": by_words})
    before, without_model = path.read_bytes(), hashdb.connect(path)
    for report in without_model.sync(), without_model.sync(file), without_model.ingest(file, on_conflict="replace"):
        assert (counts(report), report.round) == ((0, 0, 0, 50), None)
    assert path.read_bytes() == before


def test_metadata_alone_keeps_the_code_and_what_the_source_lacks_stays(store, path):
    store.sync(chunk(label=None))
    store.update({"id": [1, 2], "label": ["ant", "bee"], "note": ["mine", None]})
    before, vectors = contents(path), matrix(chunk())
    assert counts(store.sync(chunk(label=None, year=[1999, *chunk()["year"].to_pylist()[1:]]))) == (0, 1, 0, 39)
    assert (contents(path) | {"items": 0}, store.get(0)["year"].to_pylist()) == (before | {"items": 0}, [1999])
    vectors[1] += 1
    store.sync(chunk(label=None, year=None, image=list(vectors)))
    assert store.get(1, columns=["labels", "note", "year", "image"]).to_pylist() == [
        {"id": 1, "labels": ["ant"], "note": "mine", "year": chunk()["year"][1].as_py(), "image": vectors[1].tolist()}
    ]


def test_replace_leaves_only_identical_rows_alone(store):
    store.ingest(chunk())
    store.update({"id": [3], "note": ["not in the file"]})
    years, labels, vectors = chunk()["year"].to_pylist(), chunk()["label"].to_pylist(), matrix(chunk())
    years[0], labels[1], vectors[2, 5] = 1, "fox", 9
    report = store.ingest(chunk(year=years, label=labels, image=list(vectors)), on_conflict="replace")
    assert (report.rows, report.replaced, report.unchanged, report.skipped) == (4, 4, 36, 0)
    assert len(store.search("image", CENTRES[0], 99, as_of=1)) == 36


def test_a_source_that_looks_like_a_mistake_is_refused_unless_it_is_meant(store, path):
    with pytest.raises(hashdb.InputError, match="has no ids"):
        store.sync(chunk(id=None))
    store.sync(chunk())
    for source, message in [
        (chunk()[:0], "has no rows.*force=True"),
        (chunk()[:19], "lacks 21 of the 40.*force=True"),
        (chunk(id=None), "no column 'id'"),
        (chunk(id=[0] * 40), "is repeated"),
        (chunk(0, 41, image=None), "item 40 would have no vector"),
        (None, "not been synced with a file or a query"),
    ]:
        with pytest.raises(hashdb.InputError, match=message):
            store.sync(source)
    report = store.sync(chunk()[:19], dry_run=True)
    assert (report.deleted, report.examples["deleted"], store.info()["items"]) == (21, [19, 20, 21, 22, 23], 40)
    assert "would be refused: <Table> lacks 21" in report.notes[0]
    assert (store.sync(chunk()[:19], force=True).deleted, store.sync(chunk()[:0], force=True).deleted) == (21, 19)


def test_a_query_is_remembered_with_its_scope_and_only_sync_runs_it(store, path, tmp_path, cli):
    file = saved(chunk(shop=[1, 2] * 20), tmp_path / "products.parquet")
    store.sync(file)
    with duckdb.connect(tmp_path / "other.duckdb") as other:
        other.execute(f"CREATE TABLE products AS FROM '{file}' WHERE id > 3")
    query = f"ATTACH '{tmp_path}/other.duckdb' AS other (READ_ONLY); FROM other.products WHERE shop = 2"
    assert counts(store.sync(sql=query, where="shop = ?", parameters=[2])) == (0, 0, 2, 18)
    with duckdb.connect(tmp_path / "other.duckdb") as other:
        other.execute("DELETE FROM products WHERE id < 8; UPDATE products SET year = 1 WHERE id = 9")
    assert hashdb.connect(path).info()["items"] == 38
    assert "other options, name it" in cli("sync", "--label-column", "shop", ok=False).stderr
    assert "1 updated (9), 2 deleted (5, 7)" in cli("sync", "--dry-run").stdout
    assert "0 added, 1 updated, 2 deleted, 15 unchanged" in cli("sync").stdout


def test_it_trains_once_enough_has_changed(store):
    every = chunk(0, 400)
    store.sync(every[:200])
    assert [store.sync(every[:rows]).trained for rows in (205, 215, 240, 300)] == [False, False, True, True]
    assert store.info()["waiting"] == 0


def test_watch_syncs_when_the_file_changes_and_outlives_a_bad_one(path, tmp_path):
    file = saved(chunk(), tmp_path / "rows.parquet")
    script = "from hashdb.cli import run, watch; watch.LOOK_SECONDS = 0.02; run()"
    command = [sys.executable, "-c", script, "sync", file, "--watch", "--db", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as child:
        assert child.stdout.readline().startswith("Columns: id (id)") and "rank by blend" in child.stdout.readline()
        assert "40 added" in child.stdout.readline() and "Watching" in child.stdout.readline()
        file.write_bytes(b"half written")
        assert "Error" in child.stdout.readline()
        saved(chunk()[:5], file)
        assert "--force" in child.stdout.readline()
        saved(chunk()[:30], file)
        assert "10 deleted" in child.stdout.readline()
        time.sleep(0.1)
        child.send_signal(signal.SIGINT)
    assert (child.returncode, bare(path, "SELECT count(*) FROM hashdb_items")) == (0, [(30,)])


def test_watch_sees_a_change_in_a_folder_with_a_link_that_leads_nowhere(tmp_path, monkeypatch):
    def sync():
        calls.append(None)
        (tmp_path / "new.png").touch()
        if len(calls) == 2:
            raise KeyboardInterrupt

    (tmp_path / "link.png").symlink_to("gone.png")
    calls, looks = [], iter(range(10))
    monkeypatch.setattr(watch.time, "sleep", lambda _: next(looks))
    watch.repeat(sync, [tmp_path])
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("step", "items"), [("metadata.update", 40), ("catalog.add_commit", 40), ("changes.first_rows", 45)]
)
def test_a_kill_leaves_the_old_state_or_the_new(store, path, tmp_path, step, items):
    store.sync(chunk())
    file = saved(pa.concat_tables([chunk(year=[1] * 40)[5:], chunk(100, 10, year=[1] * 10)]), tmp_path / "rows.parquet")
    script = f"""import hashdb, os, sys; from hashdb.storage import catalog, changes, metadata
{step} = changes.arrivals = lambda *_: os.kill(os.getpid(), 9)
hashdb.connect(sys.argv[1]).sync(sys.argv[2])"""
    assert subprocess.run([sys.executable, "-c", script, path, file]).returncode == -9
    assert (
        len(store.search("image", CENTRES[0], 99, where="year = 1" if items == 45 else "year > 1"))
        == store.info()["items"]
        == items
    )
    store.verify()


def test_alter_renames_drops_and_retypes_columns_and_everything_follows(store, path, cli):
    store.ingest(
        chunk(cost=range(40), note=[f"secretword{row}" for row in range(40)], code=["1.50"] * 40, title=["shoe"] * 40)
    )
    store.delete(3)
    store.add(chunk(40, 1, cost=[7]))
    assert len(store.search(keywords="secretword5")) == 1
    store.alter(rename={"Cost": "price", "title": "name"}, drop=["note"], types={"cost": "double", "code": "DOUBLE"})
    assert store.info()["metadata"] == {"year": "BIGINT", "price": "DOUBLE", "code": "DOUBLE", "name": "VARCHAR"}
    hits = store.search("image", CENTRES[0], 99, where="price = 7", columns=["price", "code"]).sort_by("id")
    assert hits.select(["id", "price", "code"]).to_pylist() == [
        {"id": 7, "price": 7, "code": 1.5},
        {"id": 40, "price": 7, "code": None},
    ]
    assert (len(store.search(keywords="secretword5")), len(store.search(keywords="shoe", k=99))) == (0, 39)
    cli("alter", "--drop", "year")
    assert bare(path, "FROM hashdb_items WHERE id = 7") == [(7, 1, 7.0, 1.5, "shoe")]
    store.compact()
    assert not any(b"secretword" in file.read_bytes() for file in path.parent.rglob("*") if file.is_file())
    store.verify()


def test_alter_refuses_what_would_lose_a_value_or_a_name():
    store = hashdb.connect(":memory:")
    store.ingest(chunk(price=[1.0] * 39 + [2.5], code=["7"] * 39 + ["007"]))
    for asked, message in [
        ({"types": {"price": "BIGINT"}}, "would change '2.5', of the item 39"),
        ({"types": {"code": "DOUBLE"}}, "would change '007', of the item 39"),
        ({"types": {"year": "INT); DROP TABLE hashdb_entries; --"}}, "not one of DuckDB's types"),
        ({"rename": {"price": "YEAR"}}, "is taken"),
        ({"rename": {"price": "image"}}, "is taken"),
        ({"rename": {"price": "label"}}, "the store uses itself"),
        ({"rename": {"price": "distance"}}, "the store uses itself"),
        ({"rename": {"price": "cost"}, "drop": "price"}, "both renamed and dropped"),
        ({"drop": ["year", "colour"]}, "no metadata column 'colour'"),
        ({"drop": "image"}, "at least one modality"),
    ]:
        with pytest.raises(hashdb.InputError, match=message):
            store.alter(**asked)
    assert [*store.info()["metadata"]] == ["year", "price", "code"]


@pytest.mark.parametrize("method", ["codebook", "oh-els"])
def test_a_renamed_modality_goes_on_as_it_would_have_and_a_dropped_one_is_gone(method):
    def rows(first, names=("image", "text")):
        columns = dict(zip(names, (list(matrix(chunk(first, 100))), sentences(100, first)["text"]), strict=True))
        return chunk(first, 100, **{"image": None} | columns)

    stores = [hashdb.connect(":memory:", method=method) for _ in range(2)]
    for store in stores:
        store.ingest(rows(0), modality={"text": "text"}, encoder={"text": by_words})
    stores[1].alter(rename={"image": "photo", "text": "body"})
    stores[0].ingest(rows(100))
    stores[1].ingest(rows(100, ("photo", "body")))
    assert stores[0].sql("FROM hashdb_codes") == stores[1].sql("FROM hashdb_codes")
    assert (before := pairs(stores[1].search("body", "card chip"))) == pairs(stores[0].search("text", "card chip"))
    stores[1].alter(drop="photo")
    assert ([*stores[1].info()["modalities"]], pairs(stores[1].search("body", "card chip"))) == (["body"], before)
    stores[1].ingest({"id": [500], "label": ["ant"], "body": ["card chip"]})
    assert pairs(stores[1].search("body", "card chip", 1, rank="cosine")) == [(500, 0)]
    stores[1].verify()


def test_the_analysts_example_runs_as_written():
    printed = subprocess.check_output([sys.executable, Path(__file__).parents[2] / "examples/products.py"], text=True)
    assert "1 added, 2 updated, 1 deleted" in printed and "trail running shoes" in printed.splitlines()[-1]


def test_a_query_that_may_hold_a_password_is_not_remembered(store, path, tmp_path):
    store.sync(file := saved(chunk(), tmp_path / "rows.parquet"))
    saved(chunk(0, 80), file)
    report = store.sync(sql=f"FROM '{file}' WHERE 'user=shop password=hunter2' <> ''")
    assert "not remembered" in report.notes[-1] and b"hunter2" not in path.read_bytes()
    with pytest.raises(hashdb.InputError, match="Name one"):
        store.sync()


@pytest.mark.parametrize("call", ["sync", "ingest"])
def test_a_column_of_vectors_under_another_name_is_not_silently_a_second_modality(store, call):
    store.sync(chunk())
    rows = chunk(0 if call == "sync" else 100).rename_columns({"image": "embedding"})
    with pytest.raises(hashdb.InputError, match="If that is the store's 'image'"):
        getattr(store, call)(rows)
    getattr(store, call)(rows, modality={"image": "embedding"})
    assert [*store.info()["modalities"]] == ["image"]


def test_a_source_that_cannot_be_remembered_does_not_leave_the_one_before_it_to_be_repeated(tmp_path):
    store, day = hashdb.connect(":memory:"), datetime.date(2024, 3, 1)
    store.sync(saved(chunk(day=[day] * 40), tmp_path / "all.parquet"))
    report = store.sync(saved(chunk(100, 5), tmp_path / "new.parquet"), where="day > ?", parameters=[day])
    assert "not remembered" in report.notes[-1]
    with pytest.raises(hashdb.InputError, match="Name one"):
        store.sync()


def test_roles_given_to_a_later_sync_are_remembered_and_the_last_source_follows_alter(tmp_path):
    store, file = hashdb.connect(":memory:"), tmp_path / "rows.parquet"
    rows = chunk(label=None, kind=["a", "b"] * 20).rename_columns({"image": "embedding"})
    store.sync(rows, modality={"image": "embedding"})
    store.sync(saved(rows, file), label_column="kind", modality={"image": "embedding"}, metadata="year")
    store.sync(rows.drop_columns("kind").append_column("kind", [["b", "a"] * 20]))
    assert store.get(0)["labels"].to_pylist() == [["b"]]
    store.alter(rename={"image": "photo", "year": "made"})
    saved(rows.rename_columns({"year": "made"}), file)
    store.sync()
    assert ([*store.info()["modalities"]], store.get(0)["labels"].to_pylist()) == (["photo"], [["a"]])


@pytest.mark.parametrize("stored", [35, 40])
def test_an_encoder_named_to_sync_is_checked_and_kept_whether_or_not_rows_arrive(stored):
    store, rows = hashdb.connect(":memory:"), pa.table(sentences(40) | {"vector": by_words(sentences(40)["text"])})
    store.sync(rows[:stored])
    with pytest.raises(hashdb.InputError, match="did not make the vectors"):
        store.sync(rows, encoder={"vector": lambda texts: np.array(by_letters(texts))[:, :16]})
    store.sync(rows, encoder={"vector": by_words})
    store.update({"id": 3, "text": "other words"})
    assert pairs(store.search("vector", "other words", 1, rank="cosine")) == [(3, 0)]
    with pytest.raises(hashdb.InputError, match="cannot take"):
        store.sync(rows.drop_columns("text"), encoder={"vector": "another/model"}, force=True)


@pytest.mark.parametrize(
    ("old", "new", "expected"), [(7, "007", "007"), (1.5, "1.50", 1.5), ({"a": 1}, {"b": 2}, {"a": None, "b": 2})]
)
def test_a_value_of_another_type_is_unchanged_only_if_it_is_the_same(tmp_path, old, new, expected):
    store = hashdb.connect(":memory:")
    store.sync(chunk(0, 4, code=[old] * 4))
    report = store.sync(saved(chunk(0, 4, code=[new] * 4), tmp_path / "rows.parquet"))
    assert (report.updated, store.get(0)["code"].to_pylist()) == (4 * (old != expected), [expected])


def test_a_source_with_the_old_models_vectors_does_not_undo_a_reembed():
    store, moved = hashdb.connect(":memory:"), chunk(image=list(-matrix(chunk())))
    store.sync(chunk())
    store.reembed("image", moved)
    with pytest.raises(hashdb.InputError, match="would replace most vectors of 'image'"):
        store.sync(chunk())
    assert (store.sync(moved).unchanged, store.sync(chunk(), force=True).updated) == (40, 40)


def test_words_in_a_csv_are_words_even_if_all_look_like_numbers(tmp_path):
    store, file = hashdb.connect(":memory:", encoder={"text": by_words}), tmp_path / "edits.csv"
    store.sync(sentences(4))
    file.write_text("id,text\n1,1984\n")
    store.update(file)
    assert pairs(store.search("text", "1984", 1, rank="cosine")) == [(1, 0)]


def outcome(call, *given, **options):
    try:
        report = call(*given, **options)
    except hashdb.InputError as error:
        return str(error)
    return counts(report), report.skipped, report.replaced, report.new_classes


@pytest.mark.parametrize(
    ("call", "rows", "options", "expected"),
    [
        ("sync", chunk(year=["soon"] * 40), {}, "no type fits both"),
        ("sync", chunk(year=[[1]] * 40), {}, "no type fits both"),
        ("sync", chunk(0, 41, image=None), {}, "would have no vector"),
        ("sync", chunk(image=list(matrix(chunk()) * 1000)), {}, "another scale"),
        ("sync", chunk(text=list(matrix(chunk()))), {}, "takes one modality"),
        ("sync", chunk(label=["new"] * 40), {}, "((0, 40, 0, 0), 0, 0, ['new'])"),
        ("ingest", chunk(50).rename_columns({"image": "other"}), {}, "If that is the store's"),
        ("ingest", chunk(year=[1, *chunk()["year"][1:].to_pylist()]), {"on_conflict": "replace"}, "39), 0, 1, [])"),
        ("ingest", chunk(0, 2100), {"on_conflict": "skip"}, "((2060, 0, 0, 0), 40, 0, [])"),
    ],
)
def test_a_dry_run_gives_the_counts_and_refusals_of_the_real_call(call, rows, options, expected):
    store = hashdb.connect(":memory:", method="cph")
    store.ingest(chunk())
    tried = outcome(getattr(store, call), rows, dry_run=True, **options)
    assert expected in str(tried)
    assert tried == outcome(getattr(store, call), rows, **options)


def test_words_that_look_like_numbers_are_words_in_the_column_of_words():
    store = hashdb.connect(":memory:", encoder={"text": by_words})
    store.ingest(sentences(6))
    for own, words in enumerate(["[1]", "5f" * 32, "1.5 2.5 3.5"], 10):
        store.add({"id": own, "text": words})
        assert pairs(store.search("text", by_words([words])[0], 1, rank="cosine")) == [
            (own, pytest.approx(0, abs=1e-5))
        ]
    store.add({"id": 20, "text": str([0.5] * 16)})
    assert pairs(store.search("text", [0.5] * 16, 1, rank="cosine")) == [(20, pytest.approx(0, abs=1e-5))]
    with pytest.raises(hashdb.InputError, match="12 values, where 16"):
        store.add({"id": 21, "text": str([0.5] * 12)})


def pixels(pictures):
    return [np.asarray(picture.resize((2, 2)), float).ravel() - 128 for picture in pictures]


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for own in range(3):
        Image.fromarray(np.random.default_rng(own).integers(0, 255, (4, 4, 3), np.uint8)).save(folder / f"{own}.png")
    (folder / "list.csv").write_text("id,image,year\n0,0.png,1\n1,1.png,1\n2,2.png,1\n")
    return folder


def test_a_row_whose_picture_is_skipped_changes_nothing(store, path, photos):
    store.sync(file := photos / "list.csv", encoder={"image": pixels}, skip_unreadable=True)
    file.write_text("id,image,year\n0,0.png,1\n1,1.png,1\n2,lost.png,2\n3,list.csv,2\n")
    before = Path(path).read_bytes()
    assert outcome(store.sync, dry_run=True) == outcome(store.sync) == ((0, 0, 0, 2), 2, 0, [])
    assert Path(path).read_bytes() == before
    assert "does not exist. To go on" in outcome(store.sync, file, dry_run=True)
    assert outcome(store.update, file, missing="skip").endswith("does not exist.")


@pytest.mark.parametrize("source", ["", "list.csv"])
def test_reembed_finds_pictures_that_a_sync_has_followed_to_another_place(photos, source):
    store = hashdb.connect(":memory:", encoder={"image": pixels})
    store.sync(photos / source)
    assert store.sync(photos.rename(photos.with_name("moved")) / source).unchanged == 3
    assert store.reembed("image", pixels).rows == 3
