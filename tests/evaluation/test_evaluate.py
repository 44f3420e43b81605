import json
import sys
import tempfile

import numpy as np
import pyarrow as pa
import pytest
from samples import WIDTH, chunk, matrix, saved
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity

import hashdb
from hashdb.embeddings.model import SAMPLE_WORDS
from hashdb.evaluation import rounds, scorer
from hashdb.evaluation.scorer import figures, recall

QUICK = {"method": "oh-els", "bits": 16, "hidden": 16}
FIGURES = ("map", "p10", "p1pct")


def noisy(first_id, rows=60, classes=3, **columns):
    """Classes that overlap, so that no figure sits at 1."""
    vectors = matrix(chunk(first_id, rows, classes)) + 3 * np.random.default_rng(first_id + 1).normal(
        size=(rows, WIDTH)
    )
    return chunk(first_id, rows, classes, **{"image": vectors.astype(np.float32).tolist()} | columns)


def rows_of(table, method, modality="image"):
    return [row for row in table.to_pylist() if (row["method"], row["modality"]) == (method, modality)]


def picked(row, prefix=""):
    return [row[prefix + name] for name in FIGURES]


def same_label(asked, items):
    return np.array(asked["label"].to_pylist())[:, None] == np.array(items["label"].to_pylist())


def verdict(table):
    return table.schema.metadata[b"verdict"].decode()


@pytest.mark.parametrize(
    ("settings", "search"),
    [
        ({"method": "cph", "hidden": 16}, {}),
        ({"method": "oh-els", "hidden": 16, "seed": 3}, {"last_k": 2}),
        ({"method": "codebook", "bits": 72, "detail_bits": 8}, {"rank": "soft"}),
    ],
)
def test_the_figures_are_those_of_a_real_store(settings, search):
    chunks, asked = [noisy(0), noisy(100, classes=5)], noisy(900, 30, classes=5)
    table = hashdb.evaluate(chunks, queries=asked, **settings, **search)
    items, new = pa.concat_tables(chunks), np.isin(asked["label"].to_pylist(), ["dog", "eel"])
    for suffix, train in (("", "always"), ("-frozen", "never")):
        with hashdb.connect(":memory:", **settings) as store:
            for one in chunks:
                store.ingest(one, train=train)
            hits = store.search("image", matrix(asked), k=len(items), **search)
        distances = hits.sort_by([("query", "ascending"), ("id", "ascending")])["distance"].to_numpy().reshape(30, -1)
        scores = np.array(list(map(figures, distances, same_label(asked, items))))
        last = rows_of(table, settings["method"] + suffix)[-1]
        assert picked(last) == pytest.approx(scores.mean(axis=0))
        assert picked(last, "new_") == pytest.approx(scores[new].mean(axis=0))
        assert picked(last, "old_") == pytest.approx(scores[~new].mean(axis=0))


@pytest.mark.parametrize(("rank", "offset"), [("l2", 0), ("l2", 20_000), ("dot", 0)])
def test_the_figures_of_l2_and_dot_are_those_of_their_distances(rank, offset):
    vectors, queries = matrix(noisy(0)) + offset, matrix(noisy(900, 30)) + offset
    items, asked = chunk(0, 60, image=vectors.tolist()), chunk(900, 30, image=queries.tolist())
    distances = np.linalg.norm(queries[:, None] - vectors, axis=2) if rank == "l2" else -queries @ vectors.T
    [row] = rows_of(hashdb.evaluate([items], queries=asked, rank=rank), rank)
    assert picked(row) == pytest.approx(np.mean([*map(figures, distances, same_label(asked, items))], axis=0))


@pytest.mark.parametrize("method", ["codebook", "cph"])
@pytest.mark.parametrize("labels", ["one", "several", "few"])
def test_the_blends_figures_and_recall_are_those_of_a_real_store(method, labels):
    chunks, asked = [noisy(0), noisy(100, classes=5)], noisy(900, 30, classes=5)
    settings = {"method": method} | ({"hidden": 16} if method == "cph" else {})
    told = {
        "one": lambda at, own: [own],
        "several": lambda at, own: [own, own[1]],
        "few": lambda at, own: [own][: at % 2],
    }
    chunks = [
        one.drop_columns("label").append_column(
            "labels", [[told[labels](*row) for row in enumerate(one["label"].to_pylist())]]
        )
        for one in chunks
    ]
    table, items = hashdb.evaluate(chunks, queries=asked, **settings, rank="blend"), pa.concat_tables(chunks)
    judged = np.array([bool(own) for own in items["labels"].to_pylist()])
    relevant = np.array([[name in own for own in items["labels"].to_pylist()] for name in asked["label"].to_pylist()])
    true = np.argsort(-cosine_similarity(matrix(asked), matrix(items))[:, judged], axis=1)[:, :10]
    rows = [*rows_of(table, f"{method}-blend")[-5:], rows_of(table, "cosine-as-given")[-1]]
    with hashdb.connect(":memory:", **settings) as store:
        for one in chunks:
            store.ingest(one)
        assert rows[1]["label_weight"] < store.info()["label_weight"]["image"] < rows[3]["label_weight"]
        assert rows[-1]["recall"] == 1
        for row in rows:
            options = {"rank": "blend", "exact": True, "label_weight": row["label_weight"] or 0}
            hits = store.search("image", matrix(asked), len(items), **options)
            distances = hits.sort_by([("query", "ascending"), ("id", "ascending")])["distance"].to_numpy()
            distances = distances.reshape(30, -1)[:, judged]
            assert picked(row) == pytest.approx(np.mean([*map(figures, distances, relevant[:, judged])], 0), abs=0.004)
            found = np.argsort(distances, axis=1)[:, :10]
            assert row["recall"] == pytest.approx(np.mean([*map(np.isin, found, true)]), abs=0.004)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_modality_that_no_labelled_item_has_gets_no_blend():
    words = matrix(chunk(100)).tolist()
    chunks, asked = [chunk(0), chunk(100, label=None, text=words)], chunk(900, text=words)
    table = hashdb.evaluate(chunks, queries=asked, rank="blend", **QUICK)
    assert rows_of(table, "cosine-as-given", "text") and not rows_of(table, "oh-els-blend", "text")


def test_a_store_is_not_asked_with_an_item_that_it_would_refuse_as_a_query():
    vectors = matrix(chunk())
    vectors[3] *= 30
    with hashdb.connect(":memory:", **QUICK) as store:
        store.ingest(chunk(image=vectors.tolist()))
        assert hashdb.evaluate(store)["queries"].to_pylist() == [39] * 3


@pytest.mark.parametrize(
    "option", [{"method": "cph"}, {"rank": "soft"}, {"last_k": 2}, {"label_column": "year"}, {"seed": 0}]
)
def test_a_store_is_scored_with_no_other_option(option):
    with hashdb.connect(":memory:") as store, pytest.raises(hashdb.InputError, match="its own settings"):
        hashdb.evaluate(store, **option)


def test_recall_is_the_mean_over_every_order_of_ties():
    assert recall(np.array([0.0] * 5 + [1] * 20), np.arange(2, 12)) == pytest.approx((3 + 7 * 5 / 20) / 10)


def test_cosine_is_scikit_learns_on_vectors_centred_on_the_first_round(monkeypatch):
    monkeypatch.setattr(scorer, "BLOCK_DISTANCES", 7 * 120)
    chunks, asked = [noisy(0), noisy(100, classes=5)], noisy(900, 30, classes=5)
    items, mean = pa.concat_tables(chunks), matrix(chunks[0]).mean(axis=0)
    similar = cosine_similarity(matrix(asked) - mean, matrix(items) - mean)
    expected = np.mean(list(map(average_precision_score, same_label(asked, items), similar)))
    first, last = rows_of(hashdb.evaluate(chunks, queries=asked, **QUICK), "cosine")
    assert last["map"] == pytest.approx(expected)
    assert (first["queries"], last["queries"]) == (18, 30)  # two of the five classes arrive in round 2


def test_every_method_and_length_stands_beside_the_baselines():
    table = hashdb.evaluate([chunk(0), chunk(100)], method=["cph", "oh-els"], bits=[8, 16], hidden=8, lam=2)
    learned = [
        (method + suffix, bits) for method in ("cph", "oh-els") for bits in (8, 16) for suffix in ("", "-frozen")
    ]
    rankers = [*learned, ("itq", 8), ("itq", 16), ("cosine", None)]
    rows = table.to_pylist()
    assert [(row["round"], row["method"], row["bits"]) for row in rows] == [
        (t, *one) for t in (1, 2) for one in rankers
    ]
    assert min(row["map"] for row in rows) > 0.8
    assert {row["method"] for row in rows if row["round"] == 2 and row["train_seconds"]} == {"cph", "oh-els"}


def test_held_out_rows_are_not_stored_and_are_asked_again_in_later_rounds():
    only_new = noisy(100, label=["yak", "zebu"] * 30)
    first, second = rows_of(hashdb.evaluate([noisy(0), only_new], holdout=0.25, **QUICK), "oh-els")
    assert [(row["items"], row["queries"]) for row in (first, second)] == [(45, 15), (90, 30)]
    assert picked(first, "old_") == [None] * 3
    assert second["map"] == pytest.approx((second["new_map"] + second["old_map"]) / 2)


def test_the_seed_fixes_the_figures():
    def run(seed):
        return hashdb.evaluate(noisy(0), seed=seed, **QUICK).drop_columns("train_seconds")

    assert run(1) == run(1)
    assert rows_of(run(1), "cosine") != rows_of(run(2), "cosine")


def test_queries_are_capped(monkeypatch):
    monkeypatch.setattr(rounds, "MAX_QUERIES", 12)
    table = hashdb.evaluate([noisy(0), noisy(100)], holdout=0.15, **QUICK)
    assert [row["queries"] for row in rows_of(table, "cosine")] == [9, 12]


def test_each_round_may_have_its_own_query_file_and_it_needs_no_ids(tmp_path):
    chunks = [noisy(first).rename_columns({"id": "sku", "label": "kind"}) for first in (0, 100)]
    asked = [noisy(900, rows, id=None).rename_columns({"label": "kind"}) for rows in (5, 8)]
    paths = [saved(table, tmp_path / f"{place}.parquet") for place, table in enumerate(chunks + asked)]
    table = hashdb.evaluate(paths[:2], queries=paths[2:], id_column="sku", label_column="kind", **QUICK)
    assert [(row["items"], row["queries"]) for row in rows_of(table, "oh-els")] == [(60, 5), (120, 8)]


def test_an_item_is_relevant_if_it_shares_any_label_and_unjudged_if_it_has_none(caplog):
    around = [[np.cos(angle), np.sin(angle)] for angle in np.arange(6) * np.pi / 3]
    items = {"image": around, "labels": [["x"], ["a", "x"], [], ["b"], ["x"], ["x"]]}
    asked = {"image": [[1, 0.1], [1, 0]], "labels": [["a", "b", "unseen"], ["unseen"]]}
    [row] = rows_of(hashdb.evaluate(items, queries=asked, **QUICK), "cosine")
    assert (row["items"], row["queries"]) == (5, 1)
    assert picked(row) == pytest.approx([(1 / 2 + 2 / 5) / 2, 2 / 5, 0])
    assert "1 of the rows" in caplog.text


def test_a_modality_may_come_late_and_only_on_some_rows():
    words = matrix(chunk(100, 60)).tolist()[:30] + [None] * 30
    table = hashdb.evaluate([noisy(0), noisy(100, text=words), noisy(200)], holdout=0.3, **QUICK)
    learned, cosine = rows_of(table, "oh-els", "text"), rows_of(table, "cosine", "text")
    assert [row["round"] for row in learned] == [2, 3]
    assert 0 < learned[-1]["queries"] < 18
    # Codes reach the items that have no text, and cosine cannot.
    assert learned[-1]["map"] > 0.8 > 0.6 > cosine[-1]["map"]


def test_words_are_embedded_once_for_all_methods():
    seen = []

    def letters(texts):
        seen.extend(texts)
        return [[text.count(letter) for letter in "abcdefgh"] for text in texts]

    words = chunk(0, image=None, text=chunk(0)["label"])
    table = hashdb.evaluate(words, method=["cph", "oh-els"], bits=[8, 16], hidden=8, encoder={"text": letters})
    assert seen == [SAMPLE_WORDS, *words["text"].to_pylist()]
    assert rows_of(table, "cosine", "text")[0]["map"] == pytest.approx(1)


def test_the_verdict_says_when_hashing_helps_and_when_it_does_not():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(600, 32))
    hidden_by_noise = {"label": np.where(vectors[:, 0] > 0, "a", "b"), "image": vectors}
    assert "hashing helps" in verdict(hashdb.evaluate(hidden_by_noise, **QUICK))

    classes = np.arange(600) % 100
    too_many = {"label": classes, "image": 5 * random.normal(size=(100, 32))[classes] + vectors}
    assert "does not help, and exact cosine" in verdict(hashdb.evaluate(too_many, **QUICK | {"bits": 8}))

    meaningless = {"label": classes % 2, "image": vectors}
    assert "does not help the top 10 by any margin" in verdict(hashdb.evaluate(meaningless, **QUICK))


def test_an_empty_chunk_is_no_round_and_repeated_ids_are_noted(caplog):
    table = hashdb.evaluate([chunk(0), chunk(0)[:0], chunk(0)], queries=chunk(900), **QUICK)
    assert [row["round"] for row in rows_of(table, "cosine")] == [1, 2]
    assert "no rows" in caplog.text
    assert "40 of the rows repeat an id" in caplog.text


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ([], {}, "at least one file"),
        ([chunk(0)[:0]], {}, "no rows"),
        ([chunk(0), "absent.parquet"], {}, "no file absent.parquet"),
        (chunk(0, label=None), {}, "No row has a label"),
        (chunk(0, label=list(map(str, range(40)))), {}, "No query shares a label"),
        (chunk(0, 1), {}, "No query shares a label"),
        ([chunk(0), chunk(100, image=[[1.0] * 9] * 40)], {}, "row 0"),
        (chunk(0), {"holdout": 1}, "holdout must be"),
        (chunk(0), {"holdout": 0.2, "queries": chunk(9)}, "not both"),
        (chunk(0), {"queries": [chunk(9), chunk(9)]}, "one for each round"),
        (chunk(0), {"queries": chunk(9, label=None)}, "no label column"),
        (chunk(0), {"queries": chunk(9).rename_columns({"image": "sound"})}, "none of the items' modalities"),
        (chunk(0), {"method": "lsh"}, "no method 'lsh'"),
        (chunk(0), {"method": []}, "at least one method"),
        (chunk(0), {"bits": [16, 4]}, "bits must be"),
        (chunk(0), {"method": "cph", "detail_bits": 8}, "no setting 'detail_bits'"),
        (
            chunk(0, text=chunk(0)["image"]),
            {"method": ["oh-els", "cph"]},
            "cph takes one modality.*Choose one with modality=",
        ),
        (chunk(0), {"last_k": 0}, "last_k must be"),
        (chunk(0), {"rank": "best"}, "rank must be"),
        (chunk(0), {"plot": "curves.txt"}, "must end in"),
        (chunk(0), {"plot": "absent/curves.png"}, "cannot be written"),
    ],
)
def test_bad_input_is_named_and_leaves_no_scratch_files(files, options, message, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(hashdb.InputError, match=message):
        hashdb.evaluate(files, **options)
    assert not list(tmp_path.iterdir())


def test_a_missing_plot_extra_is_named_before_any_row_is_read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(hashdb.Error, match=r"\[plot\]"):
        hashdb.evaluate(chunk(0, label=None), plot=tmp_path / "curves.png")


def test_the_command_prints_the_librarys_rows_and_draws_them_without_a_store(cli, path, tmp_path):
    files = [saved(noisy(first), tmp_path / f"{first}.parquet") for first in (0, 100)]
    options = "--method oh-els --bits 8 --bits 16 --set hidden=16 --seed 2 --threads 1 --plot curves.svg --format json"
    result = cli("evaluate", *files, *options.split())
    table = hashdb.evaluate(files, **QUICK | {"bits": [8, 16], "seed": 2})
    printed = pa.Table.from_pylist(json.loads(result.stdout), table.schema)
    assert printed.drop_columns("train_seconds") == table.drop_columns("train_seconds")
    assert result.stderr.endswith(verdict(table) + "\n")
    drawing = (tmp_path / "curves.svg").read_text()
    assert all(name in drawing for name in ("oh-els, 8 bits", "oh-els-frozen, 16 bits", "itq, 8 bits", "cosine"))
    assert not list(tmp_path.glob(f"{path.name}*"))
