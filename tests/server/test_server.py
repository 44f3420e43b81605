"""`hashdb serve`, as a process of its own on loopback, or in this one where only the routes are tested."""

import datetime
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

import duckdb
import httpx
import numpy as np
import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient
from hashdb.cli import main
from samples import WIDTH, bare, chunk, contents, matrix, saved

import hashdb
from hashdb.server import access, app

#: Odd, and past 2**53, so that a double cannot hold it.
FIRST = 2**53 + 1
TOKEN = "correct-horse-battery"
TITLES = ["it's", 'say "hi"', "x' OR '1'='1", "back\\", "'); DROP TABLE hashdb_entries; --", "é\u00a0\n$$", "%", None]
ODD_NAME = 'a "b".c'
VECTOR = matrix(chunk(7, 1))[0].tolist()
QUERY = {"modality": "image", "vectors": [VECTOR]}
JSON = {"Content-Type": "application/json"}


@contextmanager
def serving(path, *options, python=sys.executable, stop=signal.SIGINT, **environment):
    """A client of a server on the store at `path`, which must then stop cleanly, having logged no traceback."""
    command = [python, "-P", "-m", "hashdb.cli", "serve", "--db", str(path), "--port", "0", *options]
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        process = subprocess.Popen(command, stderr=file, env=os.environ | {"PYTHONFAULTHANDLER": "1"} | environment)
        try:
            while not (url := re.search(r"(http://127\.0\.0\.1:\d+)/", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.02)
            with httpx.Client(base_url=url[1], timeout=300, trust_env=False) as client:
                client.get("/health").raise_for_status()
                yield client
            process.send_signal(stop)
            assert process.wait(60) == 0, log.read_text()
            assert "Traceback" not in log.read_text(), log.read_text()
        finally:
            process.kill()
            process.wait()


@contextmanager
def in_process(path, writable=False, **options):
    with hashdb.connect(path, read_only=not writable, **options) as store:
        yield TestClient(app.create(store, access.Access(), writable), base_url="http://localhost")


def refusal_to_serve(path, *options):
    result = CliRunner().invoke(main, ["serve", "--db", str(path), *options], catch_exceptions=False)
    assert result.exit_code == 1
    return result.stderr


def answer(response):
    assert response.status_code == 200, response.text
    return response.json()


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["detail"]


def search(client, **fields):
    return answer(client.post("/search", json=fields))["hits"]


def released(path):
    """The server lets go of the file when another hashdb process asks for it, as any write does."""
    with hashdb.connect(path) as store:
        store.sql("CHECKPOINT")
    return path


def as_hits(table):
    return [row | {"id": str(row["id"])} for row in table.to_pylist()]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Two rounds of 40 items. The second brings two classes."""
    path = tmp_path_factory.mktemp("served") / "shop.duckdb"
    days = [datetime.date(2020, 1, 1 + row % 20) for row in range(40)]
    with hashdb.connect(path) as store:
        store.ingest(chunk(FIRST, title=TITLES * 5, day=days, tags=[["a"], ["a", "b"]] * 20, **{ODD_NAME: range(40)}))
        store.ingest(chunk(100, classes=5, price=[Decimal("1.50")] * 40, size=[np.nan] * 40, raw=[b"\xff\0"] * 40))
    return path


@pytest.fixture(scope="module")
def client(original):
    with serving(original) as opened:
        yield opened


@pytest.fixture(scope="module")
def library(original):
    with hashdb.connect(original, read_only=True) as store:
        yield store


@pytest.fixture(scope="module")
def copy(original):
    return shutil.copy(original, original.with_name("copy.duckdb"))


@pytest.fixture(scope="module")
def writer(copy):
    with in_process(copy, writable=True) as opened:
        yield opened


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"k": 1000},
        {"as_of": 1},
        {"last_k": 1},
        {"rank": "hamming"},
        {"group_by": "year", "group_size": 2, "k": 3},
        {"like": [101, 102], "unlike": [103]},
        {"rank": "soft"},
        {"rerank": 30},
        {"rank": "hamming", "radius": 30, "k": 80},
        {"rank": "cosine", "effort": 2},
        {"rank": "l2", "exact": True},
        {"rank": "dot", "radius": -20},
        {"rank": "cosine", "exact": True, "radius": 0.3},
        {"rank": "blend", "label_weight": 1},
    ],
    ids=str,
)
def test_a_search_gives_the_rows_that_the_library_does(client, library, options):
    vectors = matrix(chunk(7, 3))
    hits = search(client, modality="image", vectors=vectors.tolist(), **options)
    assert hits == as_hits(library.search("image", vectors, **options)) != []


def test_explain_gives_the_plan_in_place_of_the_hits(client):
    plan = answer(client.post("/search", json=filtered("round", "=", 2) | {"k": 3, "rank": "hamming", "explain": True}))
    assert (plan["plan"], plan["candidates"], plan["hits"], plan["from_index"]) == ("codes", 40, 3, ["codes"])
    plan = answer(client.post("/search", json=QUERY | {"rank": "cosine", "exact": True, "explain": True}))
    assert (plan["plan"], plan["needs_file"], plan["from_file"]) == ("exact", True, ["vectors"])


@pytest.mark.parametrize("given", [FIRST, str(FIRST)])
def test_an_id_past_two_to_the_53_survives_both_ways(client, library, given):
    hits = search(client, id=given, k=100)
    assert hits == as_hits(library.search(id=FIRST, k=100))
    assert {hit["id"] for hit in hits} == set(map(str, [*range(FIRST + 1, FIRST + 40), *range(100, 140)]))


def test_columns_and_thumbnails_come_only_on_request(client):
    def only(item, **fields):
        [hit] = search(client, **QUERY, filters=[{"column": "id", "operator": "=", "value": str(item)}], **fields)
        return {name: value for name, value in hit.items() if name not in ("query", "id", "distance")}

    assert only(FIRST) == {}
    assert only(FIRST, columns=["labels"], thumbnails=True) == {"labels": ["ant"], "thumbnail": None}
    assert only(FIRST, columns=["round", "title", "day", "tags"]) == {
        "round": 1,
        "metadata": {"title": "it's", "day": "2020-01-01", "tags": ["a"]},
    }
    everything = only(100, columns=["*"])["metadata"]
    assert [everything[name] for name in ("price", "size", "raw", "title")] == ["1.50", None, "_wA=", None]


@pytest.mark.parametrize(
    ("column", "operator", "value", "passes"),
    [
        ("year", ">", 2010.5, lambda year: year > 2010),
        ("year", ">", "2009.6", lambda year: year > 2009),
        ("price", "<", "1.504", lambda price: price is not None),
        ("year", "<=", 2005, lambda year: year <= 2005),
        ("year", "!=", -1, lambda year: True),
        ("year", "in", [2001, 2002, 2003], lambda year: 2001 <= year <= 2003),
        ("round", ">=", 2, lambda number: number == 2),
        ("id", "in", [str(FIRST), FIRST + 2], lambda item: item in (FIRST, FIRST + 2)),
        ("day", "<", "2020-01-03", lambda day: day and day.day < 3),
        ("tags", "contains", "b", lambda tags: tags == ["a", "b"]),
        ("title", "contains", "%", lambda title: title == "%"),
        ("title", "!=", None, lambda title: title is not None),
        ("title", "is not", "%", lambda title: title != "%"),
        ("title", "is", "%", lambda title: title == "%"),
        ("title", "icontains", "Drop", lambda title: "DROP" in (title or "")),
        ("tags", "icontains", "B", lambda tags: tags == ["a", "b"]),
        ("day", "is", None, lambda day: day is None),
        (ODD_NAME, "=", 3, lambda number: number == 3),
        *[("title", "=", wanted, lambda title, wanted=wanted: title == wanted) for wanted in TITLES],
    ],
)
def test_a_filter_keeps_exactly_the_items_that_pass(client, library, column, operator, value, passes):
    expected = {str(row["id"]) for row in library.sql("FROM hashdb_items").to_pylist() if passes(row[column])}
    hits = search(client, **QUERY, k=100, filters=[{"column": column, "operator": operator, "value": value}])
    assert {hit["id"] for hit in hits} == expected != set()


def test_labels_and_filters_all_apply(client):
    filters = [{"column": "id", "operator": ">", "value": 103}, {"column": "id", "operator": "<", "value": 110}]
    hits = search(client, **QUERY, labels=["dog", "eel"], filters=filters)
    assert sorted(hit["id"] for hit in hits) == ["104", "108", "109"]
    pictured = search(client, **QUERY, labels=["dog", "eel"], filters=filters, thumbnails=True)
    assert pictured == [hit | {"thumbnail": None} for hit in hits]
    assert search(client, **QUERY, filters=[{"column": "id", "operator": "in", "value": []}]) == []


def filtered(column="year", operator="=", value=1):
    return QUERY | {"filters": [{"column": column, "operator": operator, "value": value}]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "exactly one of"),
        (QUERY | {"id": 100}, "exactly one of"),
        ({"vectors": [VECTOR]}, "name the modality"),
        (QUERY | {"modality": "sound"}, "sound"),
        (QUERY | {"vectors": [[1, 2]]}, f"({WIDTH},)"),
        (QUERY | {"vectors": [VECTOR, [1]]}, f"each have {WIDTH} values"),
        (QUERY | {"vectors": [[float("nan")] * WIDTH]}, "vectors.0.0: Input should be a finite number"),
        (QUERY | {"vectors": [VECTOR] * 101}, "at most 100"),
        (QUERY | {"vectors": [VECTOR] * 11, "k": 1000}, "10,000"),
        (QUERY | {"k": 1001}, "1000"),
        (QUERY | {"k": 0}, "k: "),
        (QUERY | {"rerank": 1001}, "rerank: "),
        (QUERY | {"rank": "cosine", "effort": 101}, "effort: "),
        (QUERY | {"rank": "blend", "label_weight": -1}, "label_weight: "),
        (QUERY | {"rank": "hamming", "exact": True}, "does not apply"),
        (QUERY | {"as_of": 3}, "no round 3"),
        (QUERY | {"columns": ["version()"]}, "no column"),
        (QUERY | {"where": "true"}, "where: Input should be a valid"),
        ({"id": 5}, "No item has the id 5"),
        ({"id": float(FIRST)}, "id: "),
        ({"id": "\ud800"}, "id: "),
        ({"modality": "image", "pictures": ["cat.jpg"]}, "base64"),
        (filtered(column='year" > 0 OR "year'), "no column"),
        (filtered(column="arrival"), "no column"),
        (filtered(operator="> 0 OR year ="), "filters.0.operator"),
        (filtered(value="(SELECT 2001)"), "Cannot filter"),
        (filtered(value="a\0b"), "filters.0.value"),
        (filtered(value=[1]), "'in' takes a list"),
        (filtered(operator="<", value=None), "null goes only"),
        (QUERY | {"filters": filtered()["filters"] * 17}, "at most 16"),
    ],
)
def test_a_wrong_search_is_told_its_cause(client, body, cause):
    assert cause in refusal(client.post("/search", content=json.dumps(body), headers=JSON))


@pytest.mark.parametrize(("text", "kind"), [("{", "application/json"), (json.dumps(QUERY), "text/plain"), ("", "")])
def test_a_body_must_be_json(client, text, kind):
    assert "must be a JSON object" in refusal(client.post("/search", content=text, headers={"Content-Type": kind}))


@pytest.mark.parametrize("field", ["vectors", "texts", "pictures"])
@pytest.mark.parametrize("in_list", [False, True])
def test_a_search_cannot_name_a_file(client, library, tmp_path, field, in_list):
    np.save(file := str(tmp_path / "query.npy"), VECTOR)
    assert len(library.search("image", file)) == 10
    refusal(client.post("/search", json={"modality": "image", field: [file] if in_list else file}))


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_is_limited_whether_or_not_it_states_its_length(client, chunked):
    def sent(size):
        body = json.dumps(QUERY).encode().ljust(size)
        pieces = (body[start : start + 2**16] for start in range(0, size, 2**16))
        return client.post("/search", content=pieces if chunked else body, headers=JSON)

    answer(sent(32 * 2**20))
    assert "32 MiB" in refusal(sent(32 * 2**20 + 1), 413)


def test_info_rounds_and_labels_describe_the_store(client, original):
    info = answer(client.get("/info"))
    assert [info[name] for name in ("store", "items", "writable", "method")] == ["shop.duckdb", 80, False, "codebook"]
    assert (info["modalities"]["image"]["width"], info["metadata"]["day"]) == (WIDTH, "DATE")
    rounds = answer(client.get("/rounds"))
    assert [(row["round"], row["rows"], row["new_classes"]) for row in rounds] == [(1, 40, 3), (2, 40, 2)]
    assert [(row["score"],) for row in rounds] == bare(original, "SELECT score FROM hashdb_rounds ORDER BY round")
    assert [tuple(row.values()) for row in answer(client.get("/labels"))] == [
        ("ant", 22, "100"),
        ("bee", 21, "101"),
        ("cat", 21, "102"),
        ("dog", 8, "103"),
        ("eel", 8, "104"),
    ]


def test_the_page_is_told_the_stores_rank_and_whether_there_is_text(client):
    defaults = answer(client.get("/ui/defaults"))
    assert (defaults["ranks"], defaults["keywords"]) == ({"image": "blend"}, True)
    assert answer(client.get("/info"))["rank"] == "blend"


def test_the_description_lists_every_route_and_nothing_loads_from_outside(client):
    routes = {"/health", "/info", "/rounds", "/labels", "/search", "/ingest", "/delete", "/get", "/add", "/update"}
    routes |= {"/train", "/compact", "/classify", "/duplicates", "/audit", "/suggest"}
    routes |= {"/sync", "/rename-label", "/alter", "/reembed"}
    assert answer(client.get("/openapi.json"))["paths"].keys() == routes
    assert [client.get(route).status_code for route in ("/docs", "/redoc", "/page/%2e%2e/app.py")] == [404] * 3
    page = client.get("/")
    assert "default-src 'self'" in page.headers["Content-Security-Policy"]
    assert {client.get(link).status_code for link in re.findall(r'(?:src|href)="([\w/.]+)"', page.text)} == {200}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example", "Origin": "http://127.0.0.1.other.example"}, 403),
        ({"Host": "other.example@localhost"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_host_and_origin_are_checked(client, headers, status):
    assert client.post("/search", json=QUERY, headers=headers).status_code == status


def test_a_token_guards_all_that_comes_from_the_store(original):
    with serving(original, "--allow-host", "Search.example", HASHDB_TOKEN=TOKEN) as client:
        paths = answer(client.get("/openapi.json"))["paths"]
        for route in paths.keys() - {"/health"}:
            [(method, described)] = paths[route].items()
            assert described["security"]
            for given in (b"", f"Bearer {TOKEN[:-1]}".encode(), f"Basic {TOKEN}".encode(), b"Bearer \xe9"):
                refusal(client.request(method, route, headers={b"Authorization": given}), 401)
        for route in ("/ui/commit", "/ui/defaults", "/ui/browse", "/ui/spelling", "/ui/original", "/ui/edit"):
            refusal(client.get(route), 401)
        assert client.get("/").status_code == client.get("/page/main.js").status_code == 200
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        hosts = ("search.example", "192.0.2.1:80", "other.example")
        assert [client.get("/info", headers={"Host": host}).status_code for host in hosts] == [200, 200, 403]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--host", ""], "needs a token"),
        (["--allow-host", "search.example"], "needs a token"),
        (["--token", ""], "16 or more"),
        (["--writable"], "There is no store"),
    ],
)
def test_the_server_does_not_start_unguarded_or_without_a_store(path, options, cause):
    assert cause in refusal_to_serve(path, *options)


def test_sigterm_closes_the_store(original, path):
    with serving(shutil.copy(original, path), "--writable", stop=signal.SIGTERM) as client:
        answer(client.post("/add", json={"items": [item(id=1)]}))
    assert [file.name for file in path.parent.iterdir() if file.suffix in (".wal", ".held")] == []
    assert bare(path, "SELECT count(*) FROM hashdb_items") == [(81,)]


def test_a_port_in_use_is_named(original, client):
    assert f"port {client.base_url.port}" in refusal_to_serve(original, "--port", str(client.base_url.port))


def test_without_the_extra_the_error_gives_the_install_command():
    program = "import sys; sys.modules['fastapi'] = None; from hashdb.cli import main; main(['serve'])"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert (result.returncode, 'pip install ".[server]"' in result.stderr) == (1, True)


def item(**fields):
    return {"vectors": {"image": VECTOR}} | fields


def test_writes_are_off_unless_asked_for(client, original):
    assert "--writable" in refusal(client.post("/ingest", json={"items": [item(id=1)]}), 403)
    assert "--writable" in refusal(client.post("/delete", json={"ids": [101]}), 403)
    changing = ("/add", "/update", "/train", "/compact", "/sync", "/rename-label", "/alter", "/reembed")
    for route in (*changing, "/ui/edit", "/ui/delete"):
        assert "--writable" in refusal(client.post(route, json={}), 403)
    assert answer(client.post("/get", json={"ids": [101]}))["items"][0]["labels"] == ["bee"]
    assert bare(original, "SELECT count(*) FROM hashdb_rounds") == [(2,)]


def test_an_ingest_stores_what_the_library_would(store, path, tmp_path):
    store.ingest(chunk(day=[datetime.date(2020, 1, 1)] * 40))
    served = shutil.copy(path, tmp_path / "served.duckdb")
    second = chunk(FIRST, classes=4, day=[datetime.date(2021, 2, 3)] * 40)
    store.ingest(second)
    items = [
        {
            "id": str(row["id"]),
            "labels": [row["label"]],
            "vectors": {"image": row["image"]},
            "metadata": {"year": row["year"], "day": "2021-02-03"},
        }
        for row in second.to_pylist()
    ]
    with in_process(served, writable=True) as client:
        report = answer(client.post("/ingest", json={"items": items}))
        assert (report["round"], report["rows"], report["new_classes"]) == (2, 40, ["dog"])
        assert search(client, **QUERY, k=100) == as_hits(store.search("image", VECTOR, 100))
        again = answer(client.post("/ingest", json={"items": items, "on_conflict": "skip"}))
        assert (again["round"], again["skipped"]) == (None, 40)
    assert contents(served) == contents(path)


def test_a_delete_is_whole_or_not_at_all(writer):
    def left():
        return {hit["id"] for hit in search(writer, **QUERY, k=1000)}

    before = left()
    assert "nothing was deleted" in refusal(writer.post("/delete", json={"ids": [101, 5]}))
    assert "at most 10000" in refusal(writer.post("/delete", json={"ids": [101] * 10_001}))
    assert answer(writer.post("/delete", json={"ids": [102, str(FIRST)]})) == {"deleted": 2}
    assert before - left() == {"102", str(FIRST)}


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([], "at least 1"),
        ([{}] * 10_001, "at most 10000"),
        ([item(id=100)], "100"),
        ([item(id="007")], "integers"),
        ([item(id=1), item()], "items.1 has no id"),
        ([{"id": 1}], "modality"),
        ([item(vectors={"image": [1, 2]})], str(WIDTH)),
        ([item(vectors={"sound": VECTOR})], "no modality 'sound'"),
        ([{"texts": {"image": "cat.png"}}], "takes vectors, not text"),
        ([item(metadata={"year": "late"})], "no type fits both"),
        ([item(metadata={"day": "soon"})], "'day'"),
        ([item(metadata={"new": 1}), item(metadata={"new": "one"})], "one type"),
        ([item(metadata={"new": 1}), item(metadata={"NEW": 1})], "same name"),
        ([item(metadata={f"column {number}": 1}) for number in range(101)], "limit is 100"),
        ([item(metadata={"photo": {"path": "cat.png"}})], "metadata.photo"),
        *[
            ([item(metadata={name: "1"})], "cannot be called")
            for name in (" ID", "Labels", "hashdb_content:image", "Image", "label")
        ],
    ],
)
def test_a_wrong_ingest_is_told_its_cause_and_writes_nothing(writer, copy, items, cause):
    before = copy.read_bytes()
    assert cause in refusal(writer.post("/ingest", json={"items": items}))
    assert copy.read_bytes() == before


def test_an_error_or_a_note_names_an_option_as_a_request_spells_it(writer):
    taken = refusal(writer.post("/ingest", json={"items": [item(id=100)]}))
    assert taken.endswith('Pass "on_conflict": "skip" or "on_conflict": "replace", or change the ids.')
    pointless = refusal(writer.post("/ingest", json={"items": [item()], "on_conflict": "skip"}))
    assert pointless.endswith('so "on_conflict": "skip" cannot match its rows.')
    bare_item = refusal(writer.post("/ingest", json={"items": [{"id": 1}]}))
    assert bare_item.endswith("no column holds a modality. The columns are id, labels.")


def test_metadata_cannot_take_another_role(store, path):
    first = chunk(year=None).rename_columns(["sku", "kind", "photo"])
    store.ingest(first, id_column="sku", label_column="kind", modality={"image": "photo"})
    metadata = {"sku": 900, "kind": "fox", "label": "fox", "photo": "cat.png", "image": "cat.png", "text": "words"}
    metadata |= {"embedding": VECTOR} | {f"run_{place}": value for place, value in enumerate(VECTOR)}
    with in_process(path, writable=True) as client:
        report = answer(client.post("/ingest", json={"items": [item(id=50, metadata=metadata)]}))
        [hit] = search(client, **filtered("round", "=", 2), columns=["*"])
    assert (hit["id"], hit["labels"], hit["metadata"], report["new_classes"]) == ("50", [], metadata, [])
    assert list(store.info()["modalities"]) == ["image"]
    later = store.ingest(chunk(60, year=None).rename_columns(first.column_names))
    assert later.roles == {"sku": "id", "kind": "labels", "photo": "modality image"}


def test_searches_go_on_during_a_shell_ingest_and_see_the_round_whole(cli, store, path, tmp_path):
    store.ingest(chunk())
    before = as_hits(store.search("image", VECTOR, 1000))
    with serving(path) as client, ThreadPoolExecutor() as pool:
        seen = [search(client, **QUERY, k=1000)]
        ingest = pool.submit(cli, "ingest", saved(chunk(100, 300, colour=["red"] * 300), tmp_path / "next.parquet"))
        while not ingest.done():
            seen += pool.map(lambda _: search(client, **QUERY, k=1000), range(3))
        ingest.result()
        after = as_hits(store.search("image", VECTOR, 1000))
        assert search(client, **QUERY, k=1000) == after
        assert len(search(client, **filtered("colour", "=", "red"), k=1000)) == 300
    assert (len(before), len(after)) == (40, 340)
    assert all(hits in (before, after) for hits in seen)


def test_while_another_process_holds_the_file_only_a_search_that_reads_it_fails(path, original):
    with serving(shutil.copy(original, path), "--timeout", "0.1") as client:
        warm = search(client, **filtered("round"))
        with duckdb.connect(released(path)) as holder:
            holder.execute("CREATE TABLE mine AS SELECT 1")
            assert search(client, **filtered("round")) == warm
            busy = client.post("/search", json=QUERY | {"thumbnails": True})
        assert "in use" in refusal(busy, 503)
        assert busy.headers["Retry-After"] == "1"
        assert len(search(client, **QUERY, thumbnails=True)) == 10


def test_searches_that_wait_for_the_file_do_not_hold_up_those_that_need_not(path, original):
    with serving(shutil.copy(original, path)) as client, ThreadPoolExecutor(48) as pool:
        warm = search(client, **QUERY, k=200)
        with duckdb.connect(released(path)) as holder:
            holder.execute("CREATE TABLE mine AS SELECT 1")
            waiting = [pool.submit(search, client, **QUERY, thumbnails=True) for _ in range(48)]
            for _ in range(20):  # long enough for them all to arrive
                assert search(client, **QUERY, k=200) == warm
                time.sleep(0.05)
            assert not any(call.done() for call in waiting)
        assert [len(call.result()) for call in waiting] == [10] * 48


def test_times_that_python_cannot_hold_come_as_text_without_pandas(store, path, tmp_path):
    store.ingest(chunk(rows=1))
    times = "'infinity'::DATE AS day, '2020-01-02 03:04:05.123456789'::TIMESTAMP_NS AS at"
    store.ingest(sql=f"SELECT 1 AS id, vector AS image, {times} FROM hashdb_features")
    (tmp_path / "pandas.py").write_text("raise ModuleNotFoundError('pandas')")
    with serving(path, PYTHONPATH=str(tmp_path)) as client:
        [hit] = search(client, id=0, columns=["day", "at"])
    assert hit["metadata"] == {"day": "infinity", "at": "2020-01-02 03:04:05.123456789"}
