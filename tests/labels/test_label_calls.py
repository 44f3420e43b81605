"""classify, duplicates, audit and suggest, against what the data was made from."""

import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from samples import CENTRES, CLASSES, chunk
from scipy import special
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import hashdb
from hashdb.labels import Questions
from hashdb.settings import METHODS

PIXELS, DIGITS = load_digits(return_X_y=True)


def store_of(vectors, labels, **settings):
    store = hashdb.connect(":memory:", **(settings or {"method": "cph", "hidden": 0}))
    store.ingest({"id": np.arange(len(vectors)), "labels": labels, "image": vectors})
    return store


def column(table, name):
    return np.array(table[name].to_pylist())


@pytest.mark.parametrize("method", METHODS)
def test_classify_gives_each_query_its_likeliest_labels_first(method):
    store = hashdb.connect(":memory:", method=method)
    store.ingest(chunk(rows=90))
    found = store.classify("image", CENTRES[[2, 0]], k=5)
    assert found.column_names == ["query", "label", "probability", "novelty"]
    assert found["query"].to_pylist() == [0, 0, 0, 1, 1, 1]
    assert found["label"].to_pylist()[::3] == ["cat", "ant"]
    chances = column(found, "probability").reshape(2, 3)
    assert chances.sum(axis=1) == pytest.approx(1) and (np.diff(chances) <= 0).all() and chances[:, 0].min() > 0.9
    assert store.classify("image", 1000 * CENTRES[2])["probability"].to_pylist() == pytest.approx(chances[0], abs=1e-4)
    assert store.classify("image", CENTRES[:0]).schema == found.schema


def test_probabilities_follow_the_true_chances_where_classes_overlap():
    random, centres = np.random.default_rng(0), 1.5 * np.eye(3, 12) + 1
    labels = random.integers(3, size=2000)
    vectors = centres[labels] + random.normal(size=(2000, 12))
    best = store_of(vectors[:1500], labels[:1500]).classify("image", vectors[1500:], k=1)
    true = special.softmax(vectors[1500:] @ centres.T, axis=1)[np.arange(500), column(best, "label").astype(int)]
    assert np.corrcoef(true, column(best, "probability"))[0, 1] > 0.7
    assert column(best, "probability").mean() == pytest.approx(true.mean(), abs=0.04)


@pytest.mark.parametrize("rows", [20, 200])
def test_classify_gives_one_answer_however_long_the_store_has_been_open(tmp_path, rows):
    with hashdb.connect(tmp_path / "s.duckdb") as store:
        store.ingest(chunk(rows=rows))
        for first in 1000, 2000, 3000:
            store.add(chunk(first, rows=3))
            with hashdb.connect(tmp_path / "s.duckdb") as fresh:
                assert store.classify("image", CENTRES + 1) == fresh.classify("image", CENTRES + 1)


def test_novelty_marks_the_digits_that_were_never_labelled():
    labels = pa.array(DIGITS[:1200], mask=DIGITS[:1200] > 6)
    best = store_of(PIXELS[:1200], labels).classify("image", PIXELS[1200:], k=1)
    assert np.mean((column(best, "label").astype(int) == DIGITS[1200:])[DIGITS[1200:] <= 6]) > 0.93
    assert roc_auc_score(DIGITS[1200:] > 6, column(best, "novelty")) > 0.9
    assert 0 <= column(best, "novelty").min() < column(best, "novelty").max() <= 1


def test_with_several_labels_each_has_its_own_chance_and_a_stray_one_is_doubted():
    random = np.random.default_rng(0)
    pairs = np.array([random.choice(6, 2, replace=False) for _ in range(600)])
    labels = [[CLASSES[number] for number in pair] for pair in pairs]
    labels[7].append(stray := min(set(CLASSES) - set(labels[7])))
    store = store_of(CENTRES[pairs].sum(axis=1) + 0.5 * random.normal(size=(600, 12)), labels)
    found = store.classify("image", CENTRES[1] + CENTRES[4])
    assert set(found["label"].to_pylist()[:2]) == {"bee", "eel"}
    assert column(found, "probability").round().tolist() == [1, 1, 0]
    assert store.audit("image", 1).select(["id", "label"]).to_pylist() == [{"id": 7, "label": stray}]


def test_answers_follow_adds_relabelling_and_deletes_without_training(store):
    store.ingest(chunk(1000, rows=90))
    assert store.classify("image", -CENTRES[:3].sum(axis=0), 1)["novelty"][0].as_py() > 0.95
    store.add([{"id": 100 + step, "label": "fox", "image": CENTRES[5] + step / 10} for step in range(4)])
    assert store.classify("image", CENTRES[5], 1)["label"].to_pylist() == ["fox"]
    store.update({"id": [100, 101, 102, 103], "label": ["vixen"] * 4}, train="later")
    assert store.classify("image", CENTRES[5], 9)["label"].to_pylist()[0] == "vixen"
    store.delete(where="id < 1000")
    assert sorted(store.classify("image", CENTRES[5], 9)["label"].to_pylist()) == ["ant", "bee", "cat"]
    assert len(store.duplicates("image", 0.001)) == 0


def test_audit_finds_the_wrong_labels_and_says_what_they_should_be():
    wrong = np.arange(0, 1200, 40)
    labels = DIGITS[:1200].copy()
    labels[wrong] = (labels[wrong] + 3) % 10
    found = store_of(PIXELS[:1200], labels).audit("image", 30)
    assert found.column_names == ["id", "label", "suggested", "probability"]
    ids = column(found, "id")
    assert np.isin(ids, wrong).mean() >= 0.9
    assert column(found, "label").astype(int).tolist() == labels[ids].tolist()
    assert np.mean(column(found, "suggested").astype(int) == DIGITS[ids]) >= 0.9


def test_an_item_does_not_vouch_for_its_own_label_and_clean_labels_raise_no_doubt(store):
    store.ingest(chunk(rows=90))
    assert len(store.audit("image")) == 0
    store.update({"id": [4], "label": ["bea"]})
    assert store.audit("image").drop_columns("probability").to_pylist() == [
        {"id": 4, "label": "bea", "suggested": "bee"}
    ]


def test_labelling_what_is_suggested_beats_labelling_at_random():
    order = np.random.default_rng(0).permutation(1797)
    pixels, digits = PIXELS[order], DIGITS[order]

    def errors(store):
        return np.sum(column(store.classify("image", pixels[1200:], 1), "label").astype(int) != digits[1200:])

    store, labelled = store_of(pixels[:1200], pa.array(digits[:1200], mask=np.arange(1200) >= 30)), set(range(30))
    for _ in range(4):
        picks = store.suggest("image", 20)["id"].to_pylist()
        assert len(set(picks) - labelled) == 20
        labelled.update(picks)
        store.update({"id": picks, "label": digits[picks]}, train="later")
    assert errors(store) < 0.85 * errors(store_of(pixels[:110], digits[:110]))


def test_suggestions_are_varied_even_where_many_unsure_items_are_alike(store):
    store.ingest(chunk(rows=90))
    between = np.repeat((CENTRES[:3] + CENTRES[[1, 2, 0]]) / 2, 5, axis=0)
    store.add({"id": 100 + np.arange(15), "image": between})
    assert sorted((column(store.suggest("image", 3), "id") - 100) // 5) == [0, 1, 2]
    assert sorted(store.suggest("image", 99)["id"].to_pylist()) == list(range(100, 115))
    store.delete(where="id >= 100")
    assert len(store.suggest("image")) == 0


def test_with_no_labels_suggest_covers_the_data_and_the_others_say_what_to_do(store):
    store.ingest(chunk(rows=300, classes=6, label=None))
    found = store.suggest("image", 12)
    assert set(column(found, "id") % 6) == set(range(6))
    assert found["suggested"].null_count == found["probability"].null_count == 12
    for call in (lambda: store.audit("image"), lambda: store.classify("image", CENTRES[0])):
        with pytest.raises(hashdb.InputError, match=r"two or more classes.*suggest"):
            call()


def test_duplicates_are_each_true_pair_once_whatever_their_labels_and_rounds(store):
    vectors = np.vstack([PIXELS[:400], 3 * PIXELS[:5], np.zeros((2, 64))])
    ids = [f"item {number}" for number in range(407)]
    for rows in slice(400), slice(400, None):
        store.ingest({"id": ids[rows], "label": (np.arange(407) % 7)[rows], "image": vectors[rows]})
    store.delete("item 1")
    truth = store.sql("""SELECT a.id, b.id AS other, list_cosine_distance(a.vector::DOUBLE[], b.vector) AS distance
        FROM hashdb_features a, hashdb_features b WHERE a.id[6:]::INT < b.id[6:]::INT AND distance < 0.031""")
    truth = {(row["id"], row["other"]): row["distance"] for row in truth.to_pylist()}
    found = store.duplicates("image")
    pairs = {(row["id"], row["other"]): row["distance"] for row in found.to_pylist()}
    assert len(pairs) == len(found) > 50 and (np.diff(column(found, "distance")) >= 0).all()
    assert pairs == pytest.approx({pair: truth[pair] for pair in pairs}, abs=0.001)
    assert {pair for pair, distance in truth.items() if distance < 0.029} <= pairs.keys()
    copies = [{"id": ids[number], "other": ids[400 + number], "distance": 0} for number in (0, 2, 3, 4)]
    assert store.duplicates("image", 0).to_pylist() == copies
    with pytest.raises(hashdb.InputError, match=r"More than 10 pairs.*smaller radius"):
        Questions(store.searcher).duplicates("image", 0.03, 10)


def test_items_that_lack_the_modality_are_left_out(store):
    store.ingest(chunk(rows=30))
    store.ingest(chunk(100, rows=60, classes=2).rename_columns({"image": "text"}))
    assert sorted(store.classify("text", CENTRES[2], 5)["label"].to_pylist()) == ["ant", "bee"]
    assert column(store.duplicates("text", 2), "id").min() == 100
    assert len(store.duplicates("image", 2)) == 30 * 29 / 2


def test_a_released_store_answers_while_read_only(path):
    path.write_bytes(gzip.decompress((Path(__file__).parents[1] / "fixtures/format-1/cph.duckdb.gz").read_bytes()))
    assert hashdb.connect(path, read_only=True).classify("image", CENTRES[1], 1)["label"].to_pylist() == ["bee"]


def test_what_cannot_be_answered_is_refused_with_the_reason(store):
    store.ingest(chunk())
    for call, reason in (
        (lambda: store.classify("sound", CENTRES[0]), "no modality 'sound'"),
        (lambda: store.classify(CENTRES[0], 3), "name of a modality"),
        (lambda: store.classify("image", np.zeros(12)), "all zeros"),
        (lambda: store.classify("image", "words"), "no encoder"),
        (lambda: store.suggest("image", 0), "k must be 1 or more"),
        (lambda: store.duplicates("image", float("nan")), "from 0 to 2"),
        (lambda: store_of(PIXELS[:30], DIGITS[:30], keep_features=False).audit("image"), "a store that keeps them"),
    ):
        with pytest.raises(hashdb.InputError, match=reason):
            call()
