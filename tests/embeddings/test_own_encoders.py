"""Functions and objects as encoders, prefixes, and encoders for vectors that are already made."""

import numpy as np
import pytest
from samples import bare, contents

import hashdb

WORDS = ["abba", "cede", "fig", "high"]


def letters(texts):
    return [[text.count(letter) for letter in "abcdefgh"] for text in texts]


def backwards(texts):
    return np.array(letters(texts))[:, ::-1]


class Encodes:
    def encode(self, texts):
        return np.array(letters(texts), np.float16)


class Embeds:
    def embed_documents(self, texts):
        return letters(texts)

    def embed_query(self, text):
        return letters([text])[0]


def best(store, words):
    return store.search("text", words, k=1, rank="cosine")["id"].to_pylist()


def vectors(path):
    return [vector for _, _, vector in contents(path)["features"]]


@pytest.mark.parametrize("encoder", [letters, Encodes(), Embeds()], ids=["function", "encode", "langchain"])
def test_a_function_or_an_object_encodes_items_and_queries(store, path, encoder):
    store.ingest({"text": WORDS}, encoder={"text": encoder})
    store.add({"text": "dad"})
    assert vectors(path) == letters([*WORDS, "dad"])
    assert best(store, ["bab", "gif", "add"]) == [0, 2, 4]


def test_a_later_process_must_pass_an_encoder_that_gives_the_same_vectors(store, path, cli):
    store.ingest({"text": WORDS}, encoder={"text": letters})
    before = contents(path)
    assert "python:letters, and a store keeps no code" in cli("query", "--text", "bab", ok=False).stderr
    with pytest.raises(hashdb.InputError, match="pass it to connect as encoder"):
        hashdb.connect(path).add({"text": "dad"})
    other = hashdb.connect(path, encoder={"text": backwards})
    for call in (lambda: best(other, "bab"), lambda: other.add({"text": "dad"})):
        with pytest.raises(hashdb.InputError, match="backwards gives other vectors than python:letters"):
            call()
    with pytest.raises(hashdb.InputError, match="other vectors"):
        store.add({"text": "dad"}, encoder={"text": backwards})
    with pytest.raises(hashdb.InputError, match="cannot take text encoded by a/model"):
        store.add({"text": "dad"}, encoder={"text": "a/model"})
    assert (contents(path), best(store, "bab")) == (before, [0])
    store.rebuild(new := path.with_name("new.duckdb"))
    assert best(hashdb.connect(new, read_only=True, encoder={"text": Encodes()}), "bab") == [0]


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (7, "takes a model's name or folder, a function"),
        (lambda texts: 1 / 0, "failed: ZeroDivisionError"),
        (lambda texts: [1.0, 2.0, 3.0, 4.0], r"list of 4, it gave the shape \(4,\)"),
        (lambda texts: [[1.0, 2.0]], r"list of 4, it gave the shape \(1, 2\)"),
        (lambda texts: [[np.nan, 1]] * len(texts), "not a finite"),
        (lambda texts: np.ones((len(texts), 1 + len(texts))), "of 2 values, then of 5"),
    ],
)
def test_an_encoder_that_does_not_give_vectors_is_named_and_nothing_is_written(store, path, encoder, message):
    with pytest.raises(hashdb.InputError, match=message):
        store.ingest({"text": WORDS}, encoder={"text": encoder})
    assert not path.exists()


def test_a_function_that_knows_only_its_own_texts_is_taken(store):
    table = dict(zip(WORDS, np.eye(4), strict=True))
    store.ingest({"text": WORDS}, encoder={"text": lambda texts: [table[text] for text in texts]})
    assert best(store, "fig") == [2]


def test_prefixes_are_remembered_and_cannot_change(store, path):
    prefixes = {"query_prefix": {"text": "hh "}, "document_prefix": {"text": "c "}}
    store.ingest({"text": WORDS}, encoder={"text": letters}, **prefixes)
    later = hashdb.connect(path, encoder={"text": letters})
    later.add({"text": "dad"})
    assert vectors(path) == letters([f"c {text}" for text in (*WORDS, "dad")])
    assert best(later, "x") == [3]
    assert bare(path, "SELECT text FROM hashdb_items WHERE id = 0") == [("abba",)]
    with pytest.raises(hashdb.InputError, match=r"with the prefixes 'hh ' and 'c '.*cannot take"):
        later.add({"text": "bed"}, document_prefix={"text": "d "})


READY = {"id": [0, 1, 2, 3], "text": np.array(letters(WORDS), np.float32)}


@pytest.mark.parametrize(
    "attach",
    [
        lambda store, **options: store.ingest(READY, on_conflict="skip", **options),
        lambda store, **options: store.ingest(READY, on_conflict="replace", train="never", **options),
        lambda store, **options: store.add({"id": 9, "text": "dad"}, **options),
        lambda store, **options: store.ingest({"id": [9], "image": np.ones((1, 8))}, **options),
    ],
    ids=["no new row", "vectors", "words", "another modality"],
)
def test_any_write_attaches_an_encoder_of_the_right_width(store, path, attach):
    store.ingest(READY)
    before = contents(path)
    with pytest.raises(hashdb.InputError, match=r"gives vectors of 7 values, but those of the modality 'text' have 8"):
        attach(store, encoder={"text": lambda texts: np.array(letters(texts))[:, 1:]})
    with pytest.raises(hashdb.InputError, match=r"has no encoder.*ingest with encoder="):
        best(store, "bab")
    assert contents(path) == before
    attach(store, encoder={"text": letters})
    assert hashdb.connect(path).info()["modalities"]["text"]["encoder"] == "python:letters"
    assert best(store, "bab") == [0]
    store.verify()


def test_a_first_ingest_attaches_one_too_and_a_dry_run_checks_it(store, path):
    with pytest.raises(hashdb.InputError, match="gives vectors of 2 values"):
        store.ingest(READY, encoder={"text": lambda texts: [[1, 2]]}, dry_run=True)
    store.ingest(READY, encoder={"text": letters})
    assert best(store, "gif") == [2]


def test_words_are_not_mixed_into_ready_made_vectors_by_the_default_model(store):
    store.ingest(READY)
    with pytest.raises(hashdb.InputError, match=r"ready-made.*name it with encoder="):
        store.add({"id": 9, "text": "dad"})


def test_a_read_only_store_of_ready_made_vectors_takes_words_through_connect(store, path):
    store.ingest(READY)
    before = path.read_bytes()
    assert best(hashdb.connect(path, read_only=True, encoder={"text": letters}), "gif") == [2]
    assert path.read_bytes() == before
