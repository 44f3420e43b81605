"""Whatever road led to a store's rows and labels, it answers as well as a fresh store of them."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import bare, blobs, by_letters, by_words, chunk, matrix, pairs, sentences

import hashdb

VECTORS, LABELS = blobs(1600)
STORED, QUERIES, WANTED = np.arange(1000), VECTORS[1000:], LABELS[1000:]
PAIRS = {f"class {number + 1}": f"class {number}" for number in range(0, 8, 2)}


def filled(labels=LABELS, vectors=VECTORS, rows=STORED, database=":memory:", **settings):
    store = hashdb.connect(database, **settings)
    store.ingest({"id": rows, "label": labels[rows], "image": vectors[rows]})
    return store


def precision(store, labels=LABELS, **options):
    return np.mean(labels[store.search("image", QUERIES, **options)["id"]] == labels[1000:].repeat(10))


def renamed(names):
    return np.array([names.get(label, label) for label in LABELS], object)


def assert_as_good(store, labels=LABELS, fresh=None):
    fresh = fresh or filled(labels)
    for options in {}, {"rank": "blend"}:
        floor = max(precision(fresh, labels, **options) - 0.02, precision(fresh, labels, rank="cosine") - 0.005)
        assert precision(store, labels, **options) >= floor
    store.verify()


def test_after_merging_labels():
    store = filled()
    for old, new in PAIRS.items():
        assert store.rename_label(old, new).updated == np.sum(LABELS[STORED] == old)
    assert store.info()["classes"] == 4
    assert_as_good(store, renamed(PAIRS))
    assert set(store.classify("image", QUERIES, 8)["label"].to_pylist()) == set(PAIRS.values())


def test_after_a_bad_load_is_deleted():
    store = filled(np.roll(LABELS, 1), rows=np.arange(1000, 1600))
    store.delete(range(1000, 1600))
    store.ingest({"id": STORED, "label": LABELS[STORED], "image": VECTORS[STORED]})
    assert_as_good(store)


def test_after_moving_all_of_a_class_to_a_new_name_without_training():
    store, labels = filled(), renamed({"class 1": "one", "class 2": "two"})
    before = store.search("image", QUERIES[:5], columns="labels")
    moved = np.flatnonzero(labels[STORED] != LABELS[STORED])
    assert store.update({"id": moved, "label": labels[moved]}, train="later").new_classes == ["one", "two"]
    assert_as_good(store, labels)
    assert store.search("image", QUERIES[:5], columns="labels", as_of=1) == before


def test_after_fifty_small_rounds_of_adds_relabels_and_deletes():
    random, told = np.random.default_rng(0), np.where(np.arange(1600) % 3, LABELS, np.roll(LABELS, 1))
    store, live, waiting = filled(told, rows=np.arange(500)), set(range(500)), [*range(500, 1000)]
    for step in range(50):
        wrong = [item for item in sorted(live) if told[item] != LABELS[item]]
        if step % 3 == 0:
            rows, waiting = np.array(waiting[:29]), waiting[29:]
            store.add({"id": rows, "label": told[rows], "image": VECTORS[rows]})
            live |= set(rows.tolist())
        elif step % 3 == 1:
            rows = random.choice(wrong, min(len(wrong), 20), replace=False)
            told[rows] = LABELS[rows]
            store.update({"id": rows, "label": told[rows]}, train="later" if step % 4 and step < 49 else "always")
        else:
            live -= set(gone := random.choice(sorted(live), 6, replace=False).tolist())
            store.delete(gone)
    assert_as_good(store, fresh=filled(told, rows=np.array(sorted(live))))


@pytest.mark.parametrize("few", [True, False], ids=["starting again", "in a large store"])
def test_a_class_with_no_items_stops_attracting_queries(few, monkeypatch):
    store, rest = filled(), STORED[LABELS[STORED] != "class 0"]
    if not few:
        monkeypatch.setattr("hashdb.write.live_rows.FEW_ITEMS", 0)
        monkeypatch.setattr("hashdb.write.live_rows.TIMES_AS_MANY", 0)
    store.delete(where="list_contains(labels, 'class 0')")
    if not few:
        store.update({"id": rest[:1], "image": VECTORS[rest[:1]] * 1.01})
    fresh, strays = filled(rows=rest), QUERIES[WANTED == "class 0"]
    own, ideal = (np.mean(one.search("image", strays)["distance"]) for one in (store, fresh))
    assert own < ideal + 2
    assert "class 0" not in store.classify("image", strays, 8)["label"].to_pylist()


def test_a_round_that_forgets_may_bring_a_new_modality():
    store = filled(rows=np.arange(200))
    store.delete(range(50))
    store.ingest({"id": STORED[200:], "label": LABELS[200:1000], "text": VECTORS[200:1000]}, modality={"text": "text"})
    hits = store.search("text", QUERIES, rank="hamming", where="id < 200")
    assert np.mean(LABELS[hits["id"]] == WANTED.repeat(10)) > 0.5  # chance is an eighth


def test_train_forgets_even_if_no_row_waits():
    store = filled()
    store.delete([1, 2])
    assert (store.train().trained, store.train().round) == (True, None)
    store.verify()


@pytest.mark.parametrize(("share", "shuffled"), [(1, False), (0.3, False), (0.03, False), (1, True)])
def test_labels_never_hurt_the_blend(share, shuffled):
    told = np.where(np.arange(1600) < share * 1000, np.roll(LABELS, shuffled), None)
    store = filled(told)
    gain, weight = (
        precision(store, rank="blend") - precision(store, rank="cosine"),
        store.info()["label_weight"]["image"],
    )
    assert gain > (0.03 if share > 0.1 and not shuffled else -0.005)
    assert weight == 0 if shuffled else weight > 0 or share < 0.1


def test_an_earlier_round_has_its_own_labels_and_chances(store):
    store.ingest({"id": STORED, "label": np.where(STORED < 400, LABELS[STORED], None), "image": VECTORS[STORED]})
    asked = {"vectors": QUERIES[:5], "rank": "blend", "exact": True, "columns": "labels"}
    then = store.search("image", **asked)
    store.update({"id": STORED[200:], "label": np.roll(LABELS, 1)[200:1000]})
    again = store.search("image", as_of=1, **asked)
    assert (
        again.select(["id", "labels"])
        == then.select(["id", "labels"])
        != store.search("image", **asked).select(["id", "labels"])
    )
    assert again["distance"].to_numpy() == pytest.approx(then["distance"].to_numpy(), abs=1e-3)


def test_a_pure_rename_changes_no_answer_but_the_name_and_no_sketch(path):
    store = filled(database=path)
    store.update({"id": [0], "label": ["class 7" if LABELS[0] != "class 7" else "class 6"]})

    def answers():
        found = [
            store.search("image", QUERIES[:20], rank=rank, columns="labels") for rank in ("hamming", "soft", "blend")
        ]
        found += [store.classify("image", QUERIES[:20]), store.search(id=5, as_of=1, k=999, columns="labels")]
        return repr([table.to_pylist() for table in found]), sorted(Path(f"{path}.index/main").glob("sketches*"))

    before, files = answers()
    report = store.rename_label(LABELS[0], "it's new")
    assert (report.round, answers()) == (None, (before.replace(repr(LABELS[0]), repr("it's new")), files))
    assert len(store.search(id=5, k=999, label="it's new")) > 100
    store.add({"id": 5000, "label": "it's new", "image": VECTORS[0]})
    store.verify()
    with pytest.raises(hashdb.InputError, match="No item has the label"):
        store.rename_label(LABELS[0], "again")


def test_a_label_is_merged_or_retired_among_several(store, path, cli):
    store.ingest(chunk(0, 4, label=[["a", "b"], ["a"], ["b", "c"], ["c", "a"]]))
    cli("rename-label", "a", "b")
    store.rename_label("c", None)
    assert store.get(range(4))["labels"].to_pylist() == [["b"]] * 4
    assert "Give either" in cli("rename-label", "b", ok=False).stderr


@pytest.fixture
def texts():
    store = hashdb.connect(":memory:")
    store.ingest(
        sentences(60) | {"image": matrix(chunk(0, 60)), "year": range(60)},
        modality={"text": "text"},
        encoder={"text": by_words},
    )
    return store


@pytest.mark.parametrize(
    "edit",
    [
        {"changes": {"id": [7], "text": ["quite other words"]}},
        {"changes": {"id": [7], "text": ["quite other words"]}, "metadata": "text", "train": "later"},
        {"where": "id = 7", "set": {"text": "'quite other words'"}},
    ],
)
def test_new_words_are_embedded_again_and_all_else_stays(texts, edit):
    before = texts.get(7, columns=["labels", "year", "image", "text"]).to_pylist()[0]
    texts.update(**edit)
    assert texts.get(7, columns=[*before]).to_pylist() == [before | {"text": "quite other words"}]
    assert pairs(texts.search("text", "quite other words", 1, rank="cosine")) == [(7, 0)]
    assert not len(texts.search("text", before["text"], rank="cosine", radius=0.01))
    texts.add({"id": 99, "text": "added later"})
    assert pairs(texts.search("text", "added later", 1, rank="cosine")) == [(99, 0)]


@pytest.mark.parametrize("road", ["rebuild", "export"])
def test_a_copy_of_a_store_knows_which_column_has_its_words(tmp_path, road):
    store, copy = hashdb.connect(":memory:"), tmp_path / "copy.duckdb"
    store.ingest({"id": [1, 2], "Body": ["a b", "c d"]}, modality={"text": "body"}, encoder={"text": by_words})
    if road == "rebuild":
        store.rebuild(copy)
    with hashdb.connect(copy, encoder={"text": by_words}, hold=True) as new:
        if road == "export":
            new.ingest(*store.export(tmp_path / "exported"))
        new.update(where="id = 2", set={"body": "'redacted'"})
        assert pairs(new.search("text", "redacted", 1, rank="cosine")) == [(2, 0)]


@pytest.mark.parametrize("old", ["text", "body"])
def test_after_reembedding_another_column_later_rows_are_embedded_from_that_one(old):
    store, chosen = hashdb.connect(":memory:"), {"text": "body"} if old == "body" else None
    store.ingest({"id": [1, 2], old: ["a b", "c d"], "title": ["e", "f"]}, modality=chosen, encoder={"text": by_words})
    store.reembed("text", by_words, column="title")
    store.add({"id": 3, old: "g h", "title": "i"})
    store.update({"id": 1, old: "j k"})
    assert store.search("text", ["e", "i"], rank="cosine", radius=0.01)["id"].to_pylist() == [1, 3]


def test_the_same_words_or_vector_make_no_round_and_null_words_take_the_vector_away(texts):
    same = {"id": [3], "text": sentences(1, 3)["text"], "image": matrix(chunk(0, 60))[3:4], "year": [1]}
    assert texts.update(same).round is None
    texts.update({"id": [3], "text": [None]})
    assert texts.sql("SELECT modality FROM hashdb_features WHERE id = 3")[0].to_pylist() == ["image"]
    texts.add({"id": 99, "text": "only words"})
    with pytest.raises(hashdb.InputError, match="item 99 would have no vector"):
        texts.update({"id": [99], "text": [None]})


def test_update_takes_a_vector_and_fills_in_a_modality():
    store = filled(rows=np.arange(200))
    store.update({"id": [0, 1], "image": [VECTORS[500], None]})
    store.update({"id": np.arange(200), "sound": -VECTORS[:200, :10]})
    assert [*map(pairs, [store.search("image", VECTORS[row], 1, rank="cosine") for row in (500, 1)])] == [
        [(0, 0)],
        [(1, 0)],
    ]
    assert pairs(store.search("sound", -VECTORS[9, :10], 1, rank="cosine")) == [(9, 0)]
    assert store.get(range(200))["labels"].to_pylist() == [[label] for label in LABELS[:200]]
    store.verify()


@pytest.mark.parametrize("method", ["codebook", "cph", "oh-els"])
def test_reembed_learns_a_function_of_new_vectors_onto_the_stored_codes(path, method):
    old = np.tanh(VECTORS @ np.random.default_rng(0).normal(size=(24, 40)) / 5)
    store = filled(vectors=old, database=path, method=method)
    store.ingest({"id": [1000], "label": LABELS[1000:1001], "image": old[1000:1001]})
    codes, shuffled = bare(path, "FROM hashdb_codes"), np.random.default_rng(0).permutation(1001)
    with pytest.raises(hashdb.InputError, match="1 of the items have no vector in <dict>: 1000"):
        store.reembed("image", {"id": STORED, "image": VECTORS[STORED]})
    with pytest.raises(hashdb.InputError, match=r"no file .*mistyped\.parquet"):
        store.reembed("image", "mistyped.parquet")
    store.reembed("image", {"id": shuffled, "vector": VECTORS[shuffled]})
    assert (bare(path, "FROM hashdb_codes"), store.info()["modalities"]) == (codes, {"image": {"width": 24}})
    assert precision(store) > precision(filled(method=method)) - 0.04
    assert bare(path, "FROM hashdb_search('image', ?)", QUERIES[1].tolist()) == pairs(store.search("image", QUERIES[1]))
    # An earlier round is searched by the new model too.
    assert pairs(store.search("image", QUERIES[1], as_of=1)) == pairs(
        store.search("image", QUERIES[1], where="id < 1000")
    )
    store.ingest({"id": np.arange(1001, 1300), "label": LABELS[1001:1300], "image": VECTORS[1001:1300]})
    assert precision(store, where="id < 1000") > precision(filled(method=method)) - 0.06
    store.verify()


def test_reembed_embeds_the_stored_words_while_searches_go_on_and_resumes_after_a_kill(store, path):
    store.ingest(sentences(700), encoder={"text": by_words})
    script = f"""import hashdb, os, sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); import samples
def by_letters(texts):
    if any("n600" in text for text in texts): os.kill(os.getpid(), 9)
    return samples.by_letters(texts)
hashdb.connect(sys.argv[1]).reembed("text", by_letters)"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -9
    seen, reader = [], hashdb.connect(path, encoder={"text": by_words})

    def counted(texts):
        seen.extend(texts)
        assert pairs(reader.search("text", "pin chip n3", 1, rank="cosine")) == [(3, 0)]
        return by_letters(texts)

    counted.__name__ = "by_letters"
    store.reembed("text", counted)
    assert len(seen) == 1 + 700 - 512 and not Path(f"{path}.reembed").exists()
    assert pairs(
        hashdb.connect(path, encoder={"text": by_letters}).search("text", "pin chip n3", 1, rank="cosine")
    ) == [(3, 0)]


def test_pictures_are_embedded_again_only_if_they_changed_and_reembed_needs_their_files(store, tmp_path):
    def pixels(pictures, side=4):
        opened.extend(pictures)
        return [np.asarray(picture.resize((side, side)), float).ravel() - 128 for picture in pictures]

    def draw(name, seed):
        Image.fromarray(np.random.default_rng(seed).integers(0, 255, (8, 8, 3), np.uint8)).save(folder / name)

    (folder := tmp_path / "photos").mkdir()
    opened = []
    for number in range(5):
        draw(f"{number}.png", number)
    store.sync(folder, encoder={"image": pixels})
    draw("1.png", 77)
    opened.clear()
    report = store.sync()
    assert (report.updated, report.unchanged, len(opened)) == (1, 4, 1)
    store.rebuild(tmp_path / "rebuilt.duckdb")
    assert hashdb.connect(tmp_path / "rebuilt.duckdb").sync().unchanged == 5
    (folder / "broken.png").write_bytes(b"no picture")
    report = store.sync(skip_unreadable=True)
    assert (report.rows, report.updated, report.skipped, report.unchanged) == (0, 0, 1, 5)
    store.reembed("image", lambda pictures: pixels(pictures, 3))
    assert pairs(store.search("image", folder / "1.png", 1)) == [("1.png", 0)] and all(
        store.thumbnails(["0.png", "1.png"])
    )
    shutil.copy(folder / "0.png", folder / "2.png")
    (folder / "3.png").unlink()
    with pytest.raises(hashdb.InputError, match=r"2 of the items have no picture file.*'2.png', '3.png'"):
        store.reembed("image", pixels)


def test_an_encoder_is_checked_against_stored_words_and_can_be_replaced_where_there_are_none():
    def other(texts):
        return by_words([text.upper() for text in texts])

    rows, store = sentences(60), hashdb.connect(":memory:")
    store.ingest({"id": rows["id"], "body": rows["text"], "embedding": by_words(rows["text"])})
    more = {"id": [99], "embedding": by_words(["more"])}
    with pytest.raises(hashdb.InputError, match="did not make the vectors of 'embedding': from the column 'body'"):
        store.add(more, encoder={"embedding": other})
    store.add(more, encoder={"embedding": by_words})
    store.update({"id": [3], "body": ["redacted"]})
    assert pairs(store.search("embedding", "redacted", 1)) == [(3, 0)]

    store = hashdb.connect(":memory:")
    store.ingest({"id": rows["id"], "embedding": by_words(rows["text"])}, encoder={"embedding": other})
    store.add(more, encoder={"embedding": by_words})
    assert pairs(store.search("embedding", rows["text"][5], 1)) == [(5, 0)]


def test_evaluate_says_whether_a_rebuild_is_worth_it(path, cli):
    store = filled(np.where(STORED < 10, LABELS[STORED], None), database=path, keep_features=True, method="cph")
    store.update({"id": STORED, "label": LABELS[STORED]}, train="never")
    result = cli("evaluate", "--format", "csv")
    assert "a rebuild would raise" in result.stderr and "existing,hamming,image,1000" in result.stdout
    assert "Run train first" not in result.stderr
    store.update({"id": [0], "label": ["new"]}, train="later")
    assert b"Run train first" in hashdb.evaluate(store).schema.metadata[b"verdict"]
    assert b"not worth it" in hashdb.evaluate(filled()).schema.metadata[b"verdict"]
