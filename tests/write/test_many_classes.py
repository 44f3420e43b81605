"""Past 256 classes, and with detail bits for two modalities, in a real store."""

import numpy as np
import pytest
from samples import bare

import hashdb
from hashdb.index import native

CENTRES = np.random.default_rng(0).normal(size=(600, 32))


def rows(first_id, labels):
    noise = np.random.default_rng(first_id).normal(size=(len(labels), 32))
    return {"id": first_id + np.arange(len(labels)), "label": labels, "image": CENTRES[labels] + 0.4 * noise}


def right(store, classes, **options):
    hits = store.search("image", rows(99_999, classes)["image"], 2, columns="labels", **options)
    return np.mean(np.ravel(hits["labels"].to_pylist()).astype(int) == classes.repeat(2))


def test_class_scores_outlast_the_256th_class_and_a_round_saves_only_the_classes_it_touched(store, path, monkeypatch):
    store.ingest(rows(0, np.arange(800) % 200))
    store.ingest(rows(1000, 200 + np.arange(1600) % 400))
    store.ingest(rows(3000, np.arange(20) % 10))
    store.add(rows(4000, np.array([300] * 3)) | {"label": [None] * 3})
    saved = "SELECT layer, count(DISTINCT output) FROM hashdb_weights WHERE round = 3 GROUP BY layer ORDER BY layer"
    assert bare(path, saved) == [("projection", 128), ("prototypes", 10)]
    assert bare(path, "SELECT sum(octet_length(npy)) FROM hashdb_state WHERE name LIKE 'classes%'") == [(None,)]
    assert store.search(id=4000, k=1, where="id < 4000", columns="labels")["labels"].to_pylist() == [["300"]]
    store.verify()
    for kernel in native.KERNELS[0], "numpy":
        monkeypatch.setenv("HASHDB_KERNEL", kernel)
        for classes in np.arange(0, 200, 4), np.arange(400, 600, 4):
            assert min(right(store, classes, rank="soft"), right(store, classes, rank="blend")) > 0.95
    assert store.classify("image", CENTRES[555], 1)["label"].to_pylist() == ["555"]


def test_many_classes_with_several_labels_a_row_are_found_by_soft_ranking(store):
    random = np.random.default_rng(0)
    sets = np.column_stack([np.arange(1500) % 300, 300 + np.arange(1500) % 300 // 10])
    vectors = CENTRES[sets].sum(axis=1) + 0.4 * random.normal(size=(1500, 32))
    store.ingest({"id": np.arange(1400), "labels": sets[:1400].tolist(), "image": vectors[:1400]})
    for rank in "hamming", "soft", "blend":
        found = store.search("image", vectors[1400:], 1, rank=rank)["id"].to_numpy()
        assert np.mean(sets[found, 1] == sets[1400:, 1]) > 0.95


@pytest.mark.parametrize("choice", ["", "image", "text"])
def test_an_item_is_found_by_the_modalities_that_have_detail_bits_and_by_any_under_the_blend(choice):
    random, labels = np.random.default_rng(0), np.arange(1200) % 3
    vectors = {name: 0.3 * CENTRES[labels] + random.normal(size=(1200, 32)) for name in ("image", "text")}
    store = hashdb.connect(":memory:", detail_modality=choice)
    store.ingest({"id": np.arange(1200), "label": labels, **vectors})
    for name, own in vectors.items():
        hits = store.search(name, own[:200])["id"].to_numpy().reshape(200, 10)
        found = (hits == np.arange(200)[:, None]).any(axis=1).mean()
        least, most = (0.7, 1) if not choice else (0.97, 1) if choice == name else (0, 0.3)
        assert least < found <= most
        assert store.search(name, own[:200], 1, rank="blend")["id"].to_pylist() == list(range(200))


def test_a_detail_modality_that_the_first_round_lacks_is_refused(path):
    with pytest.raises(hashdb.InputError, match="detail_modality is 'text', but the first round has only image"):
        hashdb.connect(path, detail_modality="text").ingest(rows(0, np.arange(20)))
