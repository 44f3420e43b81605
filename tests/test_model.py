"""Random histories of a store, against a dict."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from samples import CENTRES, CLASSES, pairs

import hashdb
from hashdb.index import segment
from hashdb.write import tail

IDS = st.integers(0, 14)
LABELS = st.lists(st.sampled_from(CLASSES[:4]), max_size=2, unique=True)
YEARS = st.none() | st.integers(0, 4)
COLUMNS = "labels", "round", "year"
ROWS = st.lists(st.tuples(IDS, LABELS, YEARS), min_size=1, max_size=6)


@pytest.fixture(autouse=True)
def fold_often_into_sorted_segments(monkeypatch):
    monkeypatch.setattr(tail, "TAIL_ROWS", 4)
    monkeypatch.setattr(tail, "TAIL_DELETIONS", 3)
    monkeypatch.setattr(segment, "SORTED_ROWS", 2)


def chunk_of(rows):
    ids, labels, years = zip(*rows, strict=True)
    return {"id": ids, "labels": labels, "year": years, "image": list(map(vector_of, ids))}


def vector_of(item):
    return CENTRES[item % 6] + item / 9


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.path = Path(tempfile.mkdtemp()) / "store.duckdb"
        self.items = {}  # in order of arrival
        self.former = []  # relabelled items as they were: id, facts, and the round that changed them
        self.arrivals = self.rounds = 0
        self.adding = False  # the last round takes added rows
        self.waiting = set()

    def teardown(self):
        self.store.close()
        shutil.rmtree(self.path.parent)

    def sql(self, query, *parameters):
        """Through the store, since a plain connection could not open a file that is held."""
        return [tuple(row.values()) for row in self.store.sql(query, parameters).to_pylist()]

    def arrive(self, rows, later=False):
        if not rows:
            return
        self.rounds += not (later and self.adding)
        self.adding = later
        codes = dict(self.sql("SELECT id, code[1] FROM hashdb_codes WHERE round = ?", self.rounds))
        for item, labels, year in rows:
            self.items.pop(item, None)
            self.arrivals += 1
            facts = {"round": self.rounds, "labels": labels, "year": year, "code": codes[item]}
            self.items[item] = facts | {"arrival": self.arrivals}
            self.waiting = self.waiting | {item} if later else self.waiting - {item}

    def forget(self, ids):
        self.items = {item: facts for item, facts in self.items.items() if item not in ids}
        self.former = [entry for entry in self.former if entry[0] not in ids]
        self.waiting -= set(ids)

    def as_of(self, number):
        """The items of that round in order of arrival, with today's metadata."""
        then = [(item, facts) for item, facts, until in self.former if until > number] + list(self.items.items())
        then = {item: facts | {"year": self.items[item]["year"]} for item, facts in then if facts["round"] <= number}
        return dict(sorted(then.items(), key=lambda pair: pair[1]["arrival"]))

    @initialize(hold=st.booleans())
    def first_round(self, hold):
        self.store = hashdb.connect(self.path, bits=16, method="oh-els", hidden=16, hold=hold)
        self.write([(0, ["ant"], 1), (1, ["bee"], 2), (2, ["ant"], None)], "error", "always")
        self.reader = hashdb.connect(self.path, read_only=True)

    @rule(
        rows=ROWS,
        on_conflict=st.sampled_from(["error", "skip", "replace"]),
        train=st.sampled_from(["always", "never", "later", "later"]),
    )
    def write(self, rows, on_conflict, train):
        """An add, if the rows are trained on later, or else an ingest."""
        call = self.store.add if train == "later" else partial(self.store.ingest, train=train)
        ids = [item for item, *_ in rows]
        if on_conflict == "error" and (len(set(ids)) < len(ids) or set(ids) & set(self.items)):
            with pytest.raises(hashdb.InputError, match=r"repeated|already stored"):
                call(chunk_of(rows))
            return
        call(chunk_of(rows), on_conflict=on_conflict)
        if on_conflict == "skip":
            rows = [row for at, row in enumerate(rows) if row[0] not in (*self.items, *ids[:at])]
        else:
            rows = [row for at, row in enumerate(rows) if row[0] not in ids[at + 1 :]]
            self.forget(ids)
        self.arrive(rows, train == "later")

    @rule()
    def train(self):
        assert self.store.train().rows == len(self.waiting)
        if self.waiting:
            self.rounds, self.adding, self.waiting = self.rounds + 1, False, set()

    @rule(ids=st.lists(IDS, min_size=1, max_size=2), missing=st.sampled_from(["error", "skip"]))
    def delete(self, ids, missing):
        if missing == "error" and not set(ids) <= set(self.items):
            with pytest.raises(hashdb.InputError, match="No item"):
                self.store.delete(ids)
            return
        assert self.store.delete(ids, missing=missing) == len(self.items.keys() & ids)
        self.forget(ids)

    @rule(year=st.integers(0, 4), deleting=st.booleans())
    def change_where(self, year, deleting):
        matching = [item for item, facts in self.items.items() if facts["year"] == year]
        which = {"where": "year = ?", "parameters": [year]}
        if deleting:
            assert self.store.delete(**which) == len(matching)
            self.forget(matching)
        else:
            assert self.store.update(**which, set={"year": "(year + 1) % 5"}).updated == len(matching)
            for item in matching:
                self.items[item]["year"] = (year + 1) % 5

    @precondition(lambda self: self.items)
    @rule(data=st.data(), labels=st.none() | LABELS, year=YEARS, train=st.sampled_from(["always", "later"]))
    def update(self, data, labels, year, train):
        item = data.draw(st.sampled_from(sorted(self.items)))
        self.store.update(
            {"id": [item], "year": [year]} | ({} if labels is None else {"labels": [labels]}), train=train
        )
        (before := self.items[item])["year"] = year
        if labels is not None and set(labels) != set(before["labels"]):
            self.arrive([(item, labels, year)], train == "later")
            self.former.append((item, before, self.rounds))

    @rule(hold=st.booleans(), compact=st.booleans())
    def reopen(self, hold, compact):
        if compact:
            self.store.compact()
        self.store.close()
        self.store = hashdb.connect(self.path, hold=hold)
        self.store.verify()
        assert self.store.info()["waiting"] == len(self.waiting)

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
        versions = self.sql(
            "SELECT code[1] FROM hashdb_encode('image', ?) WHERE round <= ? ORDER BY round", query, as_of
        )
        scored = [
            (item, sum((facts["code"] ^ code).bit_count() for (code,) in versions[-last_k:]))
            for item, facts in self.as_of(as_of).items()
            if (label is None or label in facts["labels"])
            and (year is None or (facts["year"] is not None and facts["year"] >= year))
        ]
        expected = sorted((pair for pair in scored if radius is None or pair[1] <= radius), key=lambda pair: pair[1])[
            :k
        ]
        where = None if year is None else f"year::BIGINT >= {year}"
        for store in (self.store, self.reader):
            hits = store.search("image", query, k, last_k=last_k, where=where, label=label, radius=radius, as_of=as_of)
            assert pairs(hits) == expected
            soft = store.search("image", query, 20, rank="soft", where=where, label=label, as_of=as_of)
            assert sorted(soft["id"].to_pylist()) == sorted(item for item, _ in scored)
        if as_of == self.rounds:
            by_sql = f"""SELECT id, distance FROM hashdb_distances('image', $1, last_k := $2)
                JOIN hashdb_items USING (id)
                WHERE {where or "true"} AND ($3 IS NULL OR id IN (SELECT id FROM hashdb_labels WHERE label = $3))
                AND distance <= coalesce($4, 999) ORDER BY distance, arrival LIMIT $5"""
            assert self.sql(by_sql, query, last_k, label, radius, k) == expected

    @rule(centre=st.integers(0, 5), year=YEARS, back=st.integers(0, 3), exact=st.booleans())
    def search_by_cosine(self, centre, year, back, exact):
        query, as_of = CENTRES[centre], max(1, self.rounds - back)
        expected = {
            item: 1 - query @ (vector := vector_of(item)) / np.linalg.norm(query) / np.linalg.norm(vector)
            for item, facts in self.as_of(as_of).items()
            if year is None or facts["year"] == year
        }
        options = {"where": None if year is None else f"year::BIGINT = {year}", "as_of": as_of, "exact": exact}
        blends = []
        for store in (self.store, self.reader):
            hits = pairs(store.search("image", query, 20, rank="cosine", **options))
            assert len(hits) == len(expected) and dict(hits) == pytest.approx(expected, abs=1e-3)
            blends.append(dict(pairs(store.search("image", query, 20, rank="blend", **options))))
        assert blends[0] == blends[1] and blends[0].keys() == expected.keys()
        assert all(blends[0][item] > distance - 1e-3 for item, distance in expected.items())

    @invariant()
    def a_long_lived_reader_has_exactly_the_live_items(self):
        hits = self.reader.search("image", CENTRES[0], 10**12).to_pylist()
        expected = [{"id": item} | {name: facts[name] for name in COLUMNS} for item, facts in self.items.items()]
        assert self.reader.get(self.items).to_pylist() == expected
        assert sorted(hit["id"] for hit in hits) == sorted(self.items)
        codes = {item: facts["code"] for item, facts in self.items.items()}
        assert dict(self.sql("SELECT id, code[1] FROM hashdb_codes")) == codes


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=10, stateful_step_count=25)
