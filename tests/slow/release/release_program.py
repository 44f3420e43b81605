"""A user's program: `python release_program.py PART` works in the current folder, and prints its answers as JSON.

It uses only public names, and the two parts that create stores run under any release. No answer is kept that a release
is free to change: what the default method learns, what any learns from a handful of rows, or an estimated distance.
"""

import base64
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pyarrow.parquet as pq
from release_data import CENTRES, CLASSES, FLAGS, PHOTO, QUERIES, ROLES, STORES, chunk, drawn, named, odd, save_files
from release_recorder import ANSWERS, USED, ask, cli, installed, keep, refused, serving, sql, use

import hashdb

FILES = []


def describe(store):
    USED.update(f"Store.info()[{name!r}]" for name in ask(store.info))
    ask(store.rounds)
    ask(store.sql, "FROM hashdb_items JOIN hashdb_codes USING (id, round) ORDER BY id")


def survey(store):
    """Every kind of search."""
    describe(store)
    info = store.info()
    ids = store.sql("SELECT id FROM hashdb_items ORDER BY id LIMIT 3")["id"].to_pylist()
    for modality, found in info["modalities"].items():
        queries = np.random.default_rng(1).normal(size=(2, found["width"]))
        ask(store.search, modality, queries, 20, columns="*")
        for options in ({}, {"rank": "soft"}, {"last_k": 2}, {"as_of": 1}, {"radius": 14}):
            ask(store.search, modality, queries, **options)
        (ask if info["keep_features"] else refused)(store.search, modality, queries, rank="cosine", exact=True)
    ask(store.search, modality, queries[0], where="year > 2008", label=["ant", "cat"], columns=["labels", "year"])
    (ask if info["keep_features"] else refused)(store.search, modality, queries, k=4, rerank=20)
    ask(store.search, id=ids[0], k=5)
    ask(store.get, ids, columns=["*", *info["modalities"]] if info["keep_features"] else "*")
    ask(store.thumbnails, ids)
    ask(store.verify)


def plain_sql(path):
    """With DuckDB alone."""
    with hashdb.connect(path, read_only=True) as store:
        query = {"modality": "image", "vector": np.cos(range(store.info()["modalities"]["image"]["width"])).tolist()}
    with duckdb.connect(path, read_only=True) as connection:
        for view in ("items", "labels", "codes", "features", "functions", "rounds"):
            sql(connection, f"hashdb_{view}")
        (first,) = connection.execute("SELECT min(id) FROM hashdb_items").fetchall()[0]
        sql(connection, "hashdb_search", **query)
        sql(connection, "hashdb_search", **query, k=4, last_k=2)
        sql(connection, "hashdb_distances", **query, last_k=2)
        sql(connection, "hashdb_encode", **query)
        sql(connection, "hashdb_similar", id=first, k=4)
        sql(connection, "hashdb_hamming", a=[5, -1], b=[6, 0])


def paths():
    return sorted(path.name for path in Path().glob("*.duckdb"))


def create():
    """The stores that the other parts start from."""
    for name, settings in STORES.items():
        with use(hashdb.connect, f"{name}.duckdb", **settings) as store:
            learned = use if name in ("default", "strings") else ask
            ask(store.ingest, chunk(0, 4 if name == "cph" else 3, name, rows=100))
            learned(store.ingest, chunk(100, 4, name))
            ask(store.delete, named(name, [3, 104]))
            ask(store.update, {"id": named(name, [5, 6]), "year": [1999, None]})
            relabel = {"id": named(name, [7, 8]), "label": ["dog", None]}
            (refused if name == "strings" else learned)(store.update, relabel)
            if hasattr(store, "add"):  # rows that wait for training
                ask(store.add, chunk(700, 3, name, rows=3))
            ask(store.info)
            ask(store.sql, "FROM hashdb_items LEFT JOIN hashdb_labels USING (id) ORDER BY id")
            keep("finds its class", store.search("image", CENTRES[0, 1], 1, columns="labels")["labels"].to_pylist())
            learned(store.search, "image", QUERIES)
            ask(store.verify)
        USED.update(f"setting {settings.get('method')} {setting}" for setting in settings)


def read():
    for path in paths():
        with use(hashdb.connect, keep("store", path), read_only=True) as store:
            survey(store)
            refused(store.ingest, chunk(900))
        plain_sql(path)


def locked():
    """Neither the folder nor its files can be written."""
    for path in paths():
        assert not os.access(path, os.W_OK) and not os.access(".", os.W_OK)
        for options in ({"read_only": True}, {}):
            with hashdb.connect(keep("store", path), **options) as store:
                describe(store)
                first = store.sql("SELECT min(id) AS id FROM hashdb_items")["id"][0].as_py()
                ask(store.search, id=first, columns="*")
                ask(store.search, "image", np.ones(store.info()["modalities"]["image"]["width"]))
                refused(store.delete, [first])
        cli('sql "SELECT * FROM hashdb_codes ORDER BY id" --format json', path)
        cli(f"query --id {first}", path)
        cli("verify", path)


def grow():
    for name in STORES:
        with hashdb.connect(keep("store", f"{name}.duckdb")) as store:
            survey(store)
            if name == "default":  # which forgets, and so learns other functions
                use(store.ingest, chunk(120, 5, name), on_conflict="replace")
                ask(store.sql, "FROM hashdb_items JOIN hashdb_labels USING (id) ORDER BY id")
                hits = store.search("image", CENTRES[0], 3, columns="labels")
                keep("finds its class", hits.drop_columns(["id", "distance"]))
                continue
            ask(store.ingest, chunk(120, 5, name), on_conflict="replace")
            ask(store.ingest, chunk(150, 5, name), on_conflict="skip", train="never")
            ask(store.add, chunk(800, 5, name, rows=5))
            ask(store.delete, named(name, [0, 155]))
            labels = {} if name == "strings" else {"label": ["eel"]}
            ask(store.update, {"id": named(name, [9]), "year": [2030]} | labels)
            survey(store)
        plain_sql(f"{name}.duckdb")


def python():
    save_files()
    store = use(hashdb.connect, "shop.duckdb", threads=1, timeout=30)
    assert isinstance(store, hashdb.Store)
    USED.add("hashdb.Store")
    ask(store.ingest, "a.parquet", train="auto")
    ask(store.ingest, sql="FROM 'b.parquet'")
    ask(store.ingest, "a.parquet", on_conflict="skip")
    ask(store.sql, "SELECT id FROM hashdb_items WHERE year = ? ORDER BY id", [2010])
    ask(store.search, "image", "q.npy")
    survey(store)
    for file in ask(store.export, "exported"):
        keep("exported", pq.read_table(file))
    ask(store.rebuild, "rebuilt.duckdb", method="oh-els", bits=32)
    refused(store.ingest, "a.parquet")
    refused(store.search, "sound", QUERIES)
    refused(store.search, "image", QUERIES[:, :5])
    refused(store.delete, [1, 9999])
    ask(store.close)
    refused(lambda: hashdb.connect("missing.duckdb", read_only=True).info())
    refused(lambda: hashdb.connect("shop.duckdb", bits=32).ingest("c.parquet"))
    hold = "import duckdb; held = duckdb.connect('shop.duckdb'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        refused(lambda: hashdb.connect("shop.duckdb", timeout=0.1).info())
        holder.communicate(b"\n")
    describe(hashdb.connect("rebuilt.duckdb"))
    for database, method in ((":memory:", "cph"), (duckdb.connect(), "oh-els")):
        with use(hashdb.connect, database, method=method) as store:
            ask(store.ingest, odd(0), modality=PHOTO, **ROLES)
            ask(store.update, "fix.parquet", train="never", **ROLES)
            describe(store)


def live():
    """An application's small writes and questions. In the shop, 7 has a wrong label and 8 has none."""
    from langchain_core.embeddings import DeterministicFakeEmbedding

    from hashdb.langchain import HashDB

    with use(hashdb.connect, "shop.duckdb", collection="main", hold=True) as store:
        ask(store.audit, "image", 1)
        ask(store.suggest, "image", 1)
        ask(store.classify, "image", QUERIES, 1)
        ask(store.add, chunk(0, rows=1).drop("id"), on_conflict="error")
        ask(store.duplicates, "image", 0)
        ask(store.search, "image", QUERIES, offset=2, where="year > ?", parameters=[2005])
        ask(store.search, keywords="item 12", k=3)
        for options in ({"rank": "cosine", "effort": 2}, {"rank": "blend", "label_weight": 1}):
            hits = use(store.search, "image", QUERIES, 1, columns="labels", **options)
            keep("finds its class", hits.drop_columns(["id", "distance"]))
        keep("shown", repr(use(store.show, ask(store.get, [9999, 1], missing="skip"))))
        ask(store.update, where="year = ?", parameters=[2010], set={"year": "year + 1"})
        ask(store.update, {"id": [1, 9999], "label": ["cat", "cat"]}, missing="skip", train="later")
        ask(store.train)
        ask(store.delete, where="year = ?", parameters=[2011])
        ask(store.delete, [2, 9999], missing="skip")
        ask(store.backup, "copy.duckdb")
        ask(store.compact)
        survey(store)
    with duckdb.connect("copy.duckdb", read_only=True) as connection:
        use(hashdb.register, connection)
        options = {"modality": "image", "vector": QUERIES[0].tolist(), "k": 4, "rank": "soft", "among": [*range(30)]}
        sql(connection, "hashdb_nearest", **options)
    settings = {"method": "codebook", "normalize": False, "detail_modality": "image"}
    with hashdb.connect("shop.duckdb", collection="odd", **settings) as store:
        ask(store.ingest, odd(0).drop("sku"), with_=odd(0).select(["sku"]), modality=PHOTO, dry_run=True, **ROLES)
        ask(store.add, odd(0), modality=PHOTO, **ROLES)
        ask(store.info)
    USED.update(f"setting codebook {setting}" for setting in settings)
    documents = use(HashDB, DeterministicFakeEmbedding(size=12), "notes.duckdb", method="cph")
    documents.add_texts(["one", "two"], [{"page": 1}, {"page": 2}], ids=["a", "b"])
    keep("documents", documents.similarity_search("two", filter={"page": 2}))


def header(table):
    """Of a table that shows times, estimates or new default codes."""
    return {"columns": dict.fromkeys(table.splitlines()[0].split()), "lines": len(table.splitlines())}


def commands():
    save_files()
    cli("ingest a.parquet --train auto --on-conflict error")
    cli("ingest --sql \"FROM 'b.parquet'\" --train never --on-conflict replace")
    cli("ingest b.parquet c.parquet --train always --on-conflict skip")
    cli("delete 1 2")
    cli("query --image q.npy -k 3 --rank hamming --last-k 2 --format table")
    cli("query --text q.npy --where 'year > 2005' --label ant --label bee --rank soft --format csv")
    cli("query --vector image=q.npy --as-of 2 --radius 50 --format json")
    cli("query --image q.npy -k 3 --rerank 20 --format json")
    cli("query --id 17", None, HASHDB_DB="shop.duckdb", HASHDB_TIMEOUT="5")
    for form in ("table", "json", "csv"):
        cli(f"sql 'FROM hashdb_items ORDER BY id LIMIT 9' --format {form}")
    for form in ("json", "csv"):
        cli(f"info --format {form}")
        cli(f"rounds --format {form}")
    cli("info --format table", read=lambda text: dict(re.findall(r"(?m)^([\w.]+) +(.*?) *$", text)))
    cli("rounds --format table", read=header)
    cli("export exported")
    cli("verify")
    for line in ("ingest a.parquet", "delete 9999", "query", "query --rank wrong", "sql 'FROM nothing'"):
        cli(line, ok=False)
    cli("info", "missing.duckdb", ok=False)

    cli("ingest a.parquet", None)
    cli("info --format json", None)
    tuned = "--bits 32 --seed 2 --set hidden=16"
    for db, method in (("one.duckdb", "cph --no-keep-features"), ("two.duckdb", "oh-els --keep-features")):
        cli(f"ingest odd.parquet {FLAGS} --modality image=photo --method {method} {tuned}", db)
        cli("query --image q.npy --format json", db)
        cli(f"rebuild re-{db} --method {method} {tuned}", "cph.duckdb")
        cli("query --image q.npy --format json", f"re-{db}")
    cli(f"update fix.parquet {FLAGS} --train never", "two.duckdb")
    cli("query --image q.npy --format json", "two.duckdb")
    for number, train in enumerate(("always", "auto")):
        Path("fix.csv").write_text(f"id,label,year\n{20 + number},eel,\\N\n")
        cli(f"update fix.csv --train {train}")
    cli("query --id 20 --format json")
    cli("ingest a.parquet --method codebook --detail-bits 16", "three.duckdb")
    cli("rebuild four.duckdb --method codebook --detail-bits 16")
    for db in ("three.duckdb", "four.duckdb"):
        cli("info --format json", db)
    for kernel in ("portable", "numpy"):
        line = installed("query", "--image", "q.npy", "--db", "shop.duckdb")
        keep(kernel, subprocess.check_output(line, env=os.environ | {"HASHDB_KERNEL": kernel}, text=True))


def live_commands():
    save_files()
    for form, query in (("table", "--image q.npy"), ("json", "--text q.npy"), ("csv", "--vector image=q.npy")):
        for line in (f"classify {query} -k 1", "audit --modality image -k 1", "suggest --modality image -k 1"):
            cli(f"{line} --format {form}", read=header if form == "table" else None)
        cli(f"duplicates --modality image --radius 0 --format {form}")
        cli(f"get 1 2 --columns year --missing error --format {form}")
    cli("get 1 9999 --missing skip")
    cli("query --image q.npy --rank cosine --exact --offset 1 --where 'year > ?' --parameters 2005 --columns year")
    cli("query --image q.npy --rank blend --effort 2 --label-weight 1", read=header)
    cli("query --keywords 'item 12' -k 3")
    pq.write_table(chunk(500).select(["id"]), "ids.parquet")
    pq.write_table(chunk(500).drop("id"), "rest.parquet")
    cli("ingest rest.parquet --with ids.parquet --dry-run")
    for rule in ("error", "skip", "replace"):
        cli(f"add a.parquet --on-conflict {rule}")
    cli("update --where 'id = ?' --parameters 9 --set year=year+1 --missing error")
    Path("fix.csv").write_text("id,label\n9,cat\n9999,cat\n")
    cli("update fix.csv --missing skip --train later")
    cli("train")
    cli("delete --where 'year = ?' --parameters 2011 --missing error")
    cli("delete 1 9999 --missing skip")
    cli("backup copy.duckdb")
    cli("compact", read=lambda text: text.split(" from ")[0])
    cli("query --image q.npy --format json")
    for number, method in enumerate(("codebook --detail-bits 8", "cph --no-keep-features", "oh-els --keep-features")):
        tuned = "--bits 32 --seed 2" + " --set hidden=16" * bool(number)
        cli(f"add odd.parquet {FLAGS} --modality image=photo --method {method} {tuned}", f"{number}.duckdb")
        cli("info --format json", f"{number}.duckdb")


def evaluate():
    save_files()
    files = ["a.parquet", "b.parquet"]
    table = ask(hashdb.evaluate, files, method="oh-els", bits=[16, 32], holdout=0.1, threads=1, hidden=16, seed=1)
    keep("verdict", b"verdict" in table.schema.metadata)
    options = {"modality": PHOTO, "queries": "odd2.parquet", "last_k": 1, "rank": "soft", "plot": "curves.png"}
    ask(hashdb.evaluate, ["odd.parquet"], method=["cph", "oh-els"], **options, **ROLES)
    keep("default", use(hashdb.evaluate, files).select(["round", "method", "items", "queries"]))
    both = "--method cph --method oh-els --bits 16 --set hidden=16 --seed 1 --modality image=photo"
    cli(f"evaluate odd.parquet odd2.parquet {both} {FLAGS} --holdout 0.1 --last-k 2 --rank soft --format json")
    cli(f"evaluate odd.parquet {both} {FLAGS} --queries odd2.parquet --rank hamming --plot curves.svg --format csv")
    cli("evaluate a.parquet --method codebook --detail-bits 16 --format table", read=header)
    for rank in ("cosine", "blend"):
        cli(f"evaluate a.parquet --method oh-els --set hidden=16 --rank {rank}", read=header)
    keep("plots", [Path(f"curves.{kind}").read_bytes()[:4].hex() for kind in ("png", "svg")])


def http():
    search, token = {"modality": "image", "vectors": QUERIES.tolist()}, "a-token-of-enough-length"
    items = [
        {"id": 139 + row, "labels": [CLASSES[row + 2]], "vectors": {"image": vector}, "metadata": {"year": 2024}}
        for row, vector in enumerate(QUERIES.tolist())
    ]
    line = f"--db shop.duckdb --host 127.0.0.1 --writable --token {token} --allow-host shop.test --threads 1"
    with serving(f"{line} --timeout 30 --collection main", Authorization=f"Bearer {token}") as request:
        request("/train", {}, kept=False)  # the server may have got there first
        request("/classify", search | {"k": 1})
        for route in ("/audit", "/suggest"):
            request(route, {"modality": "image", "k": 1})
        request("/ingest", {"items": items}, ok=False)
        request("/ingest", {"items": items, "train": "auto", "on_conflict": "replace"})
        request("/delete", {"ids": [1, "2"], "missing": "error"})
        request("/delete", {"ids": [9999]}, ok=False)
        for route in ("/", "/openapi.json", "/health", "/info", "/rounds", "/labels"):
            request(route)
        for options in ({}, {"rank": "soft"}, {"as_of": 1}, {"last_k": 2}, {"radius": 40}, {"labels": ["bee"]}):
            request("/search", search | options)
        request("/search", search | {"k": 3, "rerank": 20})
        request("/search", {"id": "17", "columns": ["*"], "thumbnails": True})
        filters = [("year", operator, 2010) for operator in ("=", "!=", "<", "<=", ">", ">=")]
        for column, operator, value in (*filters, ("id", "in", [5, 9]), ("title", "contains", "m 1")):
            request("/search", search | {"filters": [{"column": column, "operator": operator, "value": value}]})
        request("/search", search | {"rank": "cosine", "exact": True, "offset": 1, "columns": ["image"]})
        request("/search", search | {"rank": "blend", "effort": 2, "label_weight": 1}, kept=False)
        request("/search", {"keywords": "item 12", "k": 3})
        request("/get", {"ids": [5, 9999], "columns": ["*", "image"], "thumbnails": True, "missing": "skip"})
        request("/search", search | {"k": 0}, ok=False)
        request("/info", Host="shop.test")
        request("/info", ok=False, Host="other.test")
        request("/info", ok=False, Authorization="Bearer wrong")
        request("/compact", {})
        # Last, since the server trains on these when it likes.
        request("/add", {"items": [items[0] | {"id": 900}], "on_conflict": "skip"})
        request("/duplicates", {"modality": "image", "radius": 0})
        request("/update", {"items": [{"id": 5, "labels": ["ant"], "metadata": {"year": 1}}], "missing": "skip"})
    with serving("--db strings.duckdb") as request:
        request("/info")
        request("/search", {"id": "é-17", "columns": ["labels", "round", "year"]})
        request("/delete", {"ids": ["é-17"]}, ok=False)


def spark():
    from pyspark.sql import SparkSession

    import hashdb.spark

    save_files()
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    settings = {
        "spark.ui.enabled": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.codegen.wholeStage": "false",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
    }
    with SparkSession.builder.master("local[1]").config(map=settings).getOrCreate() as session:
        FILES.extend(session.sparkContext.parallelize([0], 1).map(lambda _: __import__("hashdb").__file__).collect())
        frame = session.read.parquet
        with hashdb.connect("shop.duckdb") as store:
            ask(hashdb.spark.ingest, store, frame("b.parquet"))
            store.export("codes")
            ask(hashdb.spark.search, store, "codes", "image", QUERIES, 5, last_k=2, radius=90, columns=["year"])
            survey(store)
        with hashdb.connect("new.duckdb", method="oh-els", hidden=16) as store:
            roles = ROLES | {"modality": PHOTO}
            ask(hashdb.spark.ingest, store, frame("odd.parquet"), train="auto", on_conflict="skip", **roles)
            del roles["metadata"]
            coded = use(hashdb.spark.encode, store, frame("odd2.parquet"), **roles)
            keep("coded", coded.toArrow())
            ask(hashdb.spark.search, store, coded, "image", QUERIES, rank="soft", id_column="sku")
            describe(store)


def create_album():
    with hashdb.connect("album.duckdb", method="oh-els", hidden=32) as store:
        store.ingest(drawn("first", 0))
        store.ingest(drawn("second", 4))
        store.delete(["p1"])
        store.update({"id": ["p0", "p2"], "label": ["cat", "ant"], "year": [1999, 2020]})


def counted(texts):
    return [[text.count(letter) for letter in "bcdelr"] for text in texts]


def encoders():
    rows, picture, model = drawn("photos", 8), Path("photos/ant/8.png"), "facebook/dinov2-small"
    with hashdb.connect("album.duckdb") as store:
        survey(store)
        ask(store.ingest, rows)
        refused(store.ingest, "photos")
        ask(store.ingest, "photos", encoder={"image": model}, skip_unreadable=True)
        ask(store.search, "image", [picture, picture.read_bytes()])
        ask(store.search, "text", "red circles")
        ask(store.thumbnails, ["p0", "p8", "ant/8.png"])
        survey(store)
    options = {"method": "oh-els", "queries": "first", "encoder": {"image": model}, "skip_unreadable": True}
    prefixes = {"query_prefix": {"text": "find: "}, "document_prefix": {"text": "is: "}}
    pq.write_table(captions := rows.drop("image"), "captions.parquet")
    ask(hashdb.evaluate, ["captions.parquet"], method="oh-els", queries="captions.parquet", **prefixes)
    prefixed = "captions.parquet --method oh-els --query-prefix text=find: --document-prefix text=is:"
    cli(f"evaluate {prefixed} --queries captions.parquet --format json")
    cli(f"ingest {prefixed}", "captions.duckdb")
    cli(f"add {prefixed}", "added.duckdb")
    with use(hashdb.connect, ":memory:", encoder={"text": counted}) as store:
        ask(store.ingest, captions, **prefixes)
        ask(store.add, {"id": "p", "text": "red"}, encoder={"text": counted}, skip_unreadable=True, **prefixes)
        ask(store.search, "text", "red circles", rank="cosine", exact=True)
    ask(hashdb.evaluate, ["photos"], **options)
    flags = f"photos --method oh-els --encoder image={model} --skip-unreadable"
    cli(f"evaluate {flags} --queries first --format json")
    cli(f"ingest {flags}", "new.duckdb")
    cli(f"add {flags} --on-conflict skip", "new.duckdb")
    cli(f"query --image {picture} --format json", "new.duckdb")
    cli("query --text 'blue circles' --format json", "album.duckdb")
    with hashdb.connect(":memory:") as store:
        ask(store.ingest, rows)
        ask(store.info)
    sent = base64.b64encode(picture.read_bytes()).decode()
    with serving("--db album.duckdb --writable") as request:
        item = {"id": "sent", "labels": ["ant"], "pictures": {"image": sent}, "texts": {"text": "a red circle"}}
        request("/ingest", {"items": [item]})
        request("/search", {"modality": "image", "pictures": [sent], "thumbnails": True})
        request("/search", {"modality": "text", "texts": ["red"], "columns": ["*"]})
        request("/classify", {"modality": "text", "texts": ["red circles"], "k": 1})
        request("/classify", {"modality": "image", "pictures": [sent], "k": 1})
        request("/info")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    FILES += [module.__file__ for name, module in list(sys.modules.items()) if name.split(".")[0] == "hashdb"]
    print(json.dumps({"answers": ANSWERS, "used": sorted(USED), "files": [file for file in FILES if file]}))
