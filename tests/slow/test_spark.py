"""`hashdb.spark` on real Spark, against the same work done in one process."""

import datetime
import decimal
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from samples import WIDTH, bare, chunk, contents, matrix, saved

import hashdb

pytest.importorskip("pyspark")
if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
    pytest.skip("Spark needs Java", allow_module_level=True)

from pyspark import TaskContext
from pyspark.ml.functions import array_to_vector
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import hashdb.spark
from hashdb.spark import code_column, dataframes
from hashdb.write import pipeline

#: A small function, and a code that ends in the middle of a byte.
QUICK = {"method": "oh-els", "hidden": 16, "bits": 20}


def start(master, folder):
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
        "spark.local.dir": str(folder),
        # On so few rows, compiling fast code takes longer than running slow code.
        "spark.sql.codegen.wholeStage": "false",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        "spark.executor.extraJavaOptions": "-XX:TieredStopAtLevel=1",
    }
    return SparkSession.builder.master(master).config(map=settings).getOrCreate()


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    """Two threads, and two tries a task."""
    with start("local[2, 2]", tmp_path_factory.mktemp("spark")) as session:
        yield session


@pytest.fixture
def frame(spark, tmp_path_factory):
    """A table as Spark reads it from Parquet files, one a partition, with the rows shuffled."""

    def read(table, partitions=2):
        folder = tmp_path_factory.mktemp("rows")
        rows = np.random.default_rng(partitions).permutation(len(table))
        for number, some in enumerate(np.array_split(rows, partitions)):
            saved(table.take(some), folder / f"{number}.parquet")
        spark.conf.set("spark.sql.files.minPartitionNum", partitions)
        return spark.read.parquet(str(folder))

    return read


@pytest.fixture
def store(path):
    with hashdb.connect(path, **QUICK) as opened:
        yield opened


@pytest.fixture
def twin(tmp_path):
    """A store for the same rows, ingested in this process."""
    with hashdb.connect(tmp_path / "twin.duckdb", **QUICK) as opened:
        yield opened


def assert_twins(folder):
    """The two stores hold the same items in the same order, and under 0.1% of their bits differ."""
    paths = folder / "store.duckdb", folder / "twin.duckdb"
    ours, theirs = map(contents, paths)
    codes = [np.array([code for *_, code in seen.pop("codes")]).view(np.uint64) for seen in (ours, theirs)]
    assert ours == theirs
    arrivals = [bare(path, "SELECT id FROM hashdb_entries ORDER BY arrival") for path in paths]
    assert arrivals[0] == arrivals[1]
    with hashdb.connect(paths[0]) as store:
        store.verify()
    [(bits,)] = bare(paths[0], "SELECT (settings->>'bits')::INTEGER FROM hashdb_store")
    assert len(np.unique(codes[1], axis=0)) > 2
    assert np.bitwise_count(codes[0] ^ codes[1]).sum() < 0.001 * len(codes[0]) * bits


def mixed(first_id, rows, classes):
    """Every fifth row has no label, and every seventh no text."""
    table, place = chunk(first_id, rows, classes), np.arange(rows)
    text = matrix(table)[:, 2:] + np.random.default_rng(rows).normal(size=(rows, WIDTH - 2))
    table = table.set_column(1, "label", pc.if_else(place % 5 == 0, None, table["label"]))
    return table.append_column("text", pa.array(text.tolist(), pa.list_(pa.float32()), mask=place % 7 == 0))


def with_value(table, column, row, value):
    values = table[column].to_pylist()
    values[row] = value
    return table.set_column(table.column_names.index(column), column, pa.array(values, table[column].type))


def through(frame, function):
    """The frame, with `function(batch, task)` applied to each batch whenever Spark computes it."""
    return frame.mapInArrow(lambda batches: (function(batch, TaskContext.get()) for batch in batches), frame.schema)


@pytest.mark.parametrize(("method", "partitions"), [("codebook", (1, 7)), ("cph", (3, 1)), ("oh-els", (2, 1))])
def test_every_method_gives_the_codes_of_a_local_ingest(frame, path, tmp_path, method, partitions):
    tables = [mixed(0, 900, 4), mixed(1000, 600, 6)]
    if method != "codebook":
        tables = [table.drop_columns("text") for table in tables]
    with hashdb.connect(path, method=method) as store, hashdb.connect(tmp_path / "twin.duckdb", method=method) as twin:
        for table, count in zip(tables, partitions, strict=True):
            rows = frame(table, count)
            assert rows.rdd.getNumPartitions() == count
            ours, theirs = hashdb.spark.ingest(store, rows), twin.ingest(table)
            assert (ours.round, ours.new_classes, ours.roles) == (theirs.round, theirs.new_classes, theirs.roles)
    assert ours.score == pytest.approx(theirs.score, abs=0.01)
    assert_twins(tmp_path)


def test_columns_keep_their_roles_and_types_and_rows_arrive_in_order_of_id(frame, store, twin, tmp_path, monkeypatch):
    monkeypatch.setattr(dataframes, "PARTITION_BYTES", 4000)
    ids = sorted(["007", "Z", "a", "é", "\uffee", "😀", *(f"item {number}" for number in range(34))])
    columns = {
        "sku": ids,
        "tags": [[number % 2, 1 - number % 2, int(number % 3 == 0)] for number in range(40)],
        "model.v2": chunk()["image"],
        "sizes": [list(range(8))] * 40,
        "price`s": [decimal.Decimal(number) / 4 for number in range(40)],
        "seen": [datetime.datetime(2020, 1, 1 + number % 28) for number in range(40)],
        "maker": [{"name": "a", "since": datetime.date(1990, 1, 1)}, None] * 20,
        "stock": pa.array([[("north", 1)], []] * 20, pa.map_(pa.string(), pa.int32())),
        "round": [b"\x00", None] * 20,
    }
    options = {"id_column": "sku", "label_column": "tags", "multi_hot": True, "metadata": "sizes"}
    rows = frame(pa.table(columns)).withColumn("model.v2", array_to_vector(F.col("`model.v2`")))
    hashdb.spark.ingest(store, rows, modality={"image": "model.v2"}, **options)
    twin.ingest(pa.table(columns), modality={"image": "model.v2"}, **options)
    assert_twins(tmp_path)


def test_no_vector_reaches_the_driver_in_bulk_unless_features_are_kept(frame, path, monkeypatch):
    fetched, in_id_order = [], dataframes.in_id_order
    monkeypatch.setattr(
        dataframes, "in_id_order", lambda rows, size: fetched.extend(rows.dtypes) or in_id_order(rows, size)
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=40 * WIDTH * 4))
    with hashdb.connect(path, **QUICK) as store, pytest.raises(hashdb.StoreError, match="keep_features=False"):
        hashdb.spark.ingest(store, frame(chunk()))
    with hashdb.connect(path, keep_features=False, **QUICK) as store:
        assert hashdb.spark.ingest(store, frame(chunk())).rows == 40
        store.verify()
    assert {kind for _, kind in fetched} == {"bigint", "array<string>"}
    assert bare(path, "FROM hashdb_features") == []


@pytest.mark.parametrize(("rule", "train", "name"), [("skip", "always", str), ("replace", "never", int)])
def test_stored_ids_are_skipped_or_replaced_as_in_a_local_ingest(spark, store, twin, tmp_path, rule, train, name):
    old, new = (chunk(first, 40, 5, id=[name(n) for n in range(first, first + 40)]) for first in (100, 120))
    store.ingest(old), twin.ingest(old)
    # One partition has only stored ids.
    rows = spark.createDataFrame(new[:15]).coalesce(1).union(spark.createDataFrame(new[15:]).coalesce(1))
    ours = hashdb.spark.ingest(store, rows, on_conflict=rule, train=train)
    theirs = twin.ingest(new, on_conflict=rule, train=train)
    assert (ours.rows, ours.skipped, ours.replaced) == (theirs.rows, theirs.skipped, theirs.replaced)
    assert_twins(tmp_path)


def test_no_rows_or_only_skipped_ones_make_no_round(frame, store):
    store.ingest(chunk())
    assert hashdb.spark.ingest(store, frame(chunk()).limit(0)).round is None
    report = hashdb.spark.ingest(store, frame(chunk(), 1), on_conflict="skip")
    assert (report.round, report.skipped, len(store.rounds())) == (None, 40, 1)


#: More rows than the driver reads to give the columns their roles, so that an executor meets the last one.
LONG = chunk(100, 3000)
REFUSED = {
    "nan": (with_value(LONG, "image", -1, [np.nan] * WIDTH), "column 'image', id 3099: value 0 of the vector is NaN"),
    "ragged": (with_value(LONG, "image", -1, [1.0] * 7), "column 'image', id 3099: a vector of 7 values, where 12"),
    "null id": (with_value(LONG, "id", -1, None), "column 'id': the id is missing"),
    "repeated id": (with_value(chunk(100), "id", -1, 100), "the id 100 is repeated.*dropDuplicates"),
    "stored id": (chunk(39), "the id 39 is already stored. Pass on_conflict"),
    "no ids": (chunk(id=None), "no column 'id'.*id_column"),
    "words": (chunk(100, image=None, text=["a red fox"] * 40), "column 'text': it holds text.*vectors"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_bad_input_is_a_short_error_and_changes_nothing(spark, store, path, tmp_path, case):
    table, message = REFUSED[case]
    store.ingest(chunk())
    before = contents(path)
    with pytest.raises(hashdb.InputError, match=message) as refused:
        hashdb.spark.ingest(store, spark.read.parquet(str(saved(table, tmp_path / "rows.parquet"))))
    assert len(str(refused.value).splitlines()) == 1
    assert contents(path) == before


def test_a_task_lost_while_the_codes_are_made_changes_nothing(frame, store, path):
    store.ingest(chunk())
    before = contents(path)
    # Only the last pass reads the metadata.
    lost = F.when(F.col("id") == 120, F.raise_error("the disk is gone")).otherwise(F.col("year"))
    with pytest.raises(hashdb.Error, match=r"Spark could not finish.*the disk is gone") as failure:
        hashdb.spark.ingest(store, frame(chunk(100)).withColumn("year", lost), train="never")
    assert len(str(failure.value).splitlines()) == 1
    assert contents(path) == before
    store.verify()


def test_a_retried_task_counts_nothing_twice(spark, store, twin, tmp_path):
    table, failures = chunk(0, 18_000, 6), tmp_path / "failures"

    def fail_once_after_a_whole_batch(batch, task):
        if task.attemptNumber() == 0 and batch["id"][0].as_py() > 0:
            with failures.open("a") as log:
                log.write("x")
            raise OSError("the disk is gone")
        return batch

    rows = spark.read.parquet(str(saved(table, tmp_path / "rows.parquet")))
    assert hashdb.spark.ingest(store, through(rows, fail_once_after_a_whole_batch)).rows == len(table)
    twin.ingest(table)
    assert len(failures.read_text()) > 3
    assert_twins(tmp_path)
    sums = [
        bare(tmp_path / f"{name}.duckdb", "FROM hashdb_state WHERE name LIKE 'sums.rows%'")
        for name in ("store", "twin")
    ]
    assert sums[0] == sums[1] != []


@pytest.mark.parametrize(("column", "when"), [("label", "learning"), ("image", "encoding")])
def test_a_dataframe_that_changes_between_passes_is_refused(spark, store, path, tmp_path, monkeypatch, column, when):
    store.ingest(chunk())
    before, table, flag = contents(path), chunk(100), tmp_path / "changed"
    changed = with_value(table, column, 5, {"label": "yak", "image": [0.5] * WIDTH}[column]).to_batches()[0]
    learn = pipeline.fit

    def change_and_learn(*arguments):
        if when == "learning":
            flag.touch()
        fitted = learn(*arguments)
        flag.touch()
        return fitted

    monkeypatch.setattr(pipeline, "fit", change_and_learn)
    rows = through(spark.createDataFrame(table).coalesce(1), lambda batch, _: changed if flag.exists() else batch)
    with pytest.raises(hashdb.InputError, match="different rows on two passes"):
        hashdb.spark.ingest(store, rows, train="never")
    assert contents(path) == before


def test_the_driver_merges_few_results_however_many_partitions_there_are(spark):
    driver = os.getpid()

    def added(a, b):
        return a[0] + b[0], a[1] + b[1] + (os.getpid() == driver)

    rows, merges = dataframes.folded(
        spark.range(100, numPartitions=20), lambda batches: ((len(b), 0) for b in batches), added
    )
    assert rows == 100
    assert merges <= dataframes.FAN_IN


@pytest.mark.parametrize("settings", [{"bits": 68}, QUICK, {"method": "cph"}], ids=["codebook", "oh-els", "cph"])
def test_encode_gives_the_codes_that_an_untrained_round_stores(spark, frame, path, tmp_path, settings):
    old, new = mixed(0, 300, 4), mixed(1000, 100, 5)
    if "method" in settings:
        old = old.drop_columns("text")
    with hashdb.connect(path, **settings) as store:
        store.ingest(old)
        rows = frame(new)
        encoded = hashdb.spark.encode(store, rows)
        known = new.set_column(1, "label", pc.if_else(pc.equal(new["label"], "eel"), None, new["label"]))
        store.ingest(known.select(old.column_names), train="never")
        exported = spark.read.parquet(str(store.export(tmp_path / "export")[1]))
    assert encoded.dtypes == [*rows.dtypes, exported.dtypes[-1]]
    assert sorted(encoded.select("id", "hashdb_code").collect()) == exported.select("id", "hashdb_code").collect()


def test_encode_names_its_mistakes(spark, frame, store, tmp_path):
    with pytest.raises(hashdb.StoreError, match="no store"):
        hashdb.spark.encode(store, frame(chunk()))
    store.ingest(chunk())
    with pytest.raises(hashdb.InputError, match="Expected a Spark DataFrame"):
        hashdb.spark.encode(store, chunk())
    with pytest.raises(hashdb.InputError, match="none of the store's modalities"):
        hashdb.spark.encode(store, frame(chunk(image=None, sound=chunk()["image"])))
    table, message = REFUSED["nan"]
    encoded = hashdb.spark.encode(store, spark.read.parquet(str(saved(table, tmp_path / "rows.parquet"))))
    with pytest.raises(Exception, match=message):
        encoded.collect()


def test_encode_refuses_vectors_on_another_scale_as_an_ingest_does(spark, frame, path):
    with hashdb.connect(path, method="oh-els") as store:
        store.ingest(chunk())
        longer = chunk(image=list(255 * matrix(chunk())))
        with pytest.raises(hashdb.InputError, match="another scale"):
            hashdb.spark.encode(store, frame(longer))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Three rounds with few distinct codes, whose ids fall as the items arrive."""
    folder = tmp_path_factory.mktemp("exported")
    with hashdb.connect(folder / "store.duckdb", method="cph", bits=20, hidden=0) as store:
        for first in (2000, 1000, 0):
            store.ingest(chunk(first, 300, 6, id=np.arange(first + 300, first, -1)))
        store.delete([2300, 1007])
        store.export(folder / "export")
        yield store, folder / "export"


QUERIES = matrix(chunk(5000, 12, 6))


@pytest.mark.parametrize(
    "options",
    [{"k": 120}, {"k": 5000, "last_k": 1, "radius": 2}, {"rank": "soft", "columns": ["year", "labels"]}],
    ids=["ties", "radius", "soft"],
)
def test_search_gives_the_rows_of_store_search_in_the_same_order(spark, exported, monkeypatch, options):
    store, folder = exported
    monkeypatch.setattr(code_column, "SCAN_ROWS", 100)
    expected = store.search("image", QUERIES, **options)
    assert len(expected) > len(expected.group_by(["query", "distance"]).aggregate([]))
    hits = hashdb.spark.search(store, folder, "image", QUERIES, **options)
    assert hits.to_pylist() == expected.to_pylist()
    assert hits.schema.types[:3] == expected.schema.types[:3]


def test_search_takes_a_filtered_and_shuffled_dataframe(spark, exported):
    store, folder = exported
    codes = spark.read.parquet(str(folder))
    hits = hashdb.spark.search(store, codes.where("year > 2012").repartition(3), "image", QUERIES, 50)
    assert hits.equals(store.search("image", QUERIES, 50, where="year > 2012"))
    none = hashdb.spark.search(store, codes.where("year > 3000"), "image", QUERIES)
    assert none.equals(hits[:0])


def test_search_breaks_ties_by_id_where_there_are_no_files(spark, exported):
    store, folder = exported
    codes = spark.createDataFrame(spark.read.parquet(str(folder)).select("id", "hashdb_code").toArrow())
    every = store.search("image", QUERIES[0], 1000).sort_by([("distance", "ascending"), ("id", "ascending")])
    hits = hashdb.spark.search(store, codes.withColumnRenamed("id", "sku"), "image", QUERIES[0], 60, id_column="sku")
    assert hits.equals(every[:60])


def test_search_names_its_mistakes(spark, exported, path, tmp_path):
    store, folder = exported
    with pytest.raises(hashdb.InputError, match="no column 'hashdb_code'"):
        hashdb.spark.search(store, spark.range(3), "image", QUERIES)
    with pytest.raises(hashdb.InputError, match="no modality 'text'"):
        hashdb.spark.search(store, folder, "text", QUERIES)
    for rank in ("cosine", "blend"):
        with pytest.raises(hashdb.InputError, match="Spark's search has only their codes"):
            hashdb.spark.search(store, folder, "image", QUERIES, rank=rank)
    with pytest.raises(hashdb.Error, match="does not exist"):
        hashdb.spark.search(store, tmp_path / "nowhere", "image", QUERIES)
    with hashdb.connect(path, bits=64) as other:
        other.ingest(chunk())
        with pytest.raises(hashdb.InputError, match="must have 8 values"):
            hashdb.spark.search(other, folder, "image", QUERIES)


def test_without_the_extra_the_import_says_how_to_get_it():
    script = "import sys; sys.modules['pyspark'] = None; import hashdb.spark"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[spark]"' in result.stderr.splitlines()[-1]


def test_executors_in_their_own_processes_do_the_same(spark, path, tmp_path):
    """It comes last, since a process has one Spark at a time."""
    spark.stop()
    table = mixed(0, 600, 5).drop_columns("text")
    with (
        start("local-cluster[2, 1, 1024]", tmp_path) as cluster,
        hashdb.connect(path) as store,
        hashdb.connect(tmp_path / "twin.duckdb") as twin,
    ):
        rows = cluster.read.parquet(str(saved(table, tmp_path / "rows.parquet"))).repartition(2)
        hashdb.spark.ingest(store, rows)
        twin.ingest(table)
        store.export(tmp_path / "export")
        hits = hashdb.spark.search(store, tmp_path / "export", "image", QUERIES)
        assert hits.equals(store.search("image", QUERIES))
    assert_twins(tmp_path)
