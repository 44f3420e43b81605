"""Random histories of a store, against a dict."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from samples import CENTRES, CLASSES, bare, pairs

import hashdb
from hashdb.index import segment
from hashdb.query import indexer

IDS = st.integers(0, 14)
LABELS = st.lists(st.sampled_from(CLASSES[:4]), max_size=2, unique=True)
YEARS = st.none() | st.integers(0, 4)
ROWS = st.lists(st.tuples(IDS, LABELS, YEARS), min_size=1, max_size=6)


@pytest.fixture(autouse=True)
def keep_a_folder_of_sorted_segments(monkeypatch):
    monkeypatch.setattr(indexer, "FOLDER_ITEMS", 6)
    monkeypatch.setattr(segment, "SORTED_ROWS", 2)


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.path = Path(tempfile.mkdtemp()) / "store.duckdb"
        self.store = hashdb.connect(self.path, bits=16, method="oh-els", hidden=16)
        self.items = {}  # in order of arrival
        self.rounds = 0

    def teardown(self):
        shutil.rmtree(self.path.parent)

    def arrive(self, rows):
        self.rounds += bool(rows)
        codes = dict(bare(self.path, "SELECT id, code[1] FROM hashdb_codes WHERE round = ?", self.rounds))
        for item, labels, year in rows:
            self.items.pop(item, None)
            self.items[item] = {"round": self.rounds, "labels": labels, "year": year, "code": codes[item]}

    @initialize()
    def first_round(self):
        self.ingest([(0, ["ant"], 1), (1, ["bee"], 2), (2, ["ant"], None)], "error", "always")
        self.reader = hashdb.connect(self.path, read_only=True)

    @rule(
        rows=ROWS, on_conflict=st.sampled_from(["error", "skip", "replace"]), train=st.sampled_from(["always", "never"])
    )
    def ingest(self, rows, on_conflict, train):
        ids, labels, years = zip(*rows, strict=True)
        chunk = {
            "id": ids,
            "labels": labels,
            "year": years,
            "image": CENTRES[np.array(ids) % 6] + np.array(ids)[:, None] / 9,
        }
        if on_conflict == "error" and (len(set(ids)) < len(ids) or set(ids) & set(self.items)):
            with pytest.raises(hashdb.InputError, match=r"repeated|already stored"):
                self.store.ingest(chunk)
            return
        self.store.ingest(chunk, on_conflict=on_conflict, train=train)
        if on_conflict == "skip":
            self.arrive([row for at, row in enumerate(rows) if row[0] not in (*self.items, *ids[:at])])
        else:
            self.arrive([row for at, row in enumerate(rows) if row[0] not in ids[at + 1 :]])

    @rule(ids=st.lists(IDS, min_size=1, max_size=2))
    def delete(self, ids):
        if not set(ids) <= set(self.items):
            with pytest.raises(hashdb.InputError, match="No item"):
                self.store.delete(ids)
            return
        assert self.store.delete(ids) == len(set(ids))
        self.items = {item: facts for item, facts in self.items.items() if item not in ids}

    @precondition(lambda self: self.items)
    @rule(data=st.data(), labels=st.none() | LABELS, year=YEARS)
    def update(self, data, labels, year):
        item = data.draw(st.sampled_from(sorted(self.items)))
        self.store.update({"id": [item], "year": [year]} | ({} if labels is None else {"labels": [labels]}))
        self.items[item]["year"] = year
        if labels is not None and set(labels) != set(self.items[item]["labels"]):
            self.arrive([(item, labels, year)])

    @rule()
    def reopen(self):
        self.store.close()
        self.store = hashdb.connect(self.path)
        self.store.verify()

    @rule(
        centre=st.integers(0, 5),
        k=st.integers(1, 20),
        last_k=st.integers(1, 4),
        year=YEARS,
        label=st.none() | st.sampled_from(CLASSES[:4]),
        radius=st.none() | st.integers(0, 20),
        back=st.integers(0, 3),
    )
    def search(self, centre, k, last_k, year, label, radius, back):
        query, as_of = CENTRES[centre].tolist(), max(1, self.rounds - back)
        versions = bare(
            self.path, "SELECT code[1] FROM hashdb_encode('image', ?) WHERE round <= ? ORDER BY round", query, as_of
        )
        scored = [
            (item, sum((facts["code"] ^ code).bit_count() for (code,) in versions[-last_k:]))
            for item, facts in self.items.items()
            if facts["round"] <= as_of
            and (label is None or label in facts["labels"])
            and (year is None or (facts["year"] is not None and facts["year"] >= year))
        ]
        expected = sorted((pair for pair in scored if radius is None or pair[1] <= radius), key=lambda pair: pair[1])[
            :k
        ]
        where = None if year is None else f"year::BIGINT >= {year}"
        for store in (self.store, self.reader):
            hits = store.search("image", query, k, last_k=last_k, where=where, label=label, radius=radius, as_of=as_of)
            assert pairs(hits) == expected
        if as_of == self.rounds:
            by_sql = f"""SELECT id, distance FROM hashdb_distances('image', $1, last_k := $2)
                JOIN hashdb_items USING (id)
                WHERE {where or "true"} AND ($3 IS NULL OR id IN (SELECT id FROM hashdb_labels WHERE label = $3))
                AND distance <= coalesce($4, 999) ORDER BY distance, arrival LIMIT $5"""
            assert bare(self.path, by_sql, query, last_k, label, radius, k) == expected

    @rule(centre=st.integers(0, 5), year=YEARS, back=st.integers(0, 3), exact=st.booleans())
    def search_by_cosine(self, centre, year, back, exact):
        query, as_of = CENTRES[centre], max(1, self.rounds - back)
        expected = {
            item: 1 - query @ (vector := CENTRES[item % 6] + item / 9) / np.linalg.norm(query) / np.linalg.norm(vector)
            for item, facts in self.items.items()
            if facts["round"] <= as_of and (year is None or facts["year"] == year)
        }
        options = {"where": None if year is None else f"year::BIGINT = {year}", "as_of": as_of, "exact": exact}
        blends = []
        for store in (self.store, self.reader):
            hits = pairs(store.search("image", query, 20, rank="cosine", **options))
            assert len(hits) == len(expected) and dict(hits) == pytest.approx(expected, abs=1e-3)
            blends.append(dict(pairs(store.search("image", query, 20, rank="blend", **options))))
        assert blends[0] == pytest.approx(blends[1], abs=1e-3) and blends[0].keys() == expected.keys()
        assert all(blends[0][item] > distance - 1e-3 for item, distance in expected.items())

    @invariant()
    def a_long_lived_reader_has_exactly_the_live_items(self):
        hits = self.reader.search("image", CENTRES[0], 10**12, columns="*").to_pylist()
        codes = dict(bare(self.path, "SELECT id, code[1] FROM hashdb_codes"))
        assert len(hits) == len(self.items)
        assert {
            hit["id"]: {name: hit[name] for name in ("round", "labels", "year")} | {"code": codes[hit["id"]]}
            for hit in hits
        } == self.items


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=10, stateful_step_count=20)
