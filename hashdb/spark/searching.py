"""`hashdb.spark.search`: the scan on each partition's codes, and a merge of the best."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql.pandas.types import to_arrow_schema

from hashdb.errors import InputError, Option
from hashdb.index import scan
from hashdb.index.codes import in_memory
from hashdb.index.folder import Memory
from hashdb.index.weights import Weights
from hashdb.io.source import rebatched
from hashdb.search.query_vectors import query_vectors, warn_of_scale
from hashdb.search.request import Request
from hashdb.settings import DEFAULT_K, CodeRank
from hashdb.spark import frames, jobs
from hashdb.spark.codes import CODE, TYPE, from_column
from hashdb.storage import changes
from hashdb.store import Store
from hashdb.write import snapshots

#: A task scans this many codes at a time.
SCAN_ROWS = 2**18


def search(
    store: Store,
    codes: DataFrame | str | os.PathLike[str],
    modality: str,
    vectors: Any,
    k: int = DEFAULT_K,
    *,
    last_k: int | None = None,
    radius: float | None = None,
    rank: CodeRank = "hamming",
    id_column: str = "id",
    columns: str | Sequence[str] = (),
) -> pa.Table:
    """The k nearest rows of `codes` to each query: `query`, `id`, `distance`, and any further `columns`.

    `codes` is a folder of Parquet files or a DataFrame, with ids and `hashdb_code`. The store gives only its hash
    functions. Ties go by file and then by row, which in an export is the order of arrival; or else by id.
    """
    request = Request(modality=modality, vectors=vectors, k=k, last_k=last_k, radius=radius, rank=rank, columns=columns)
    if request.by_cosine:
        raise InputError(
            Option("rank", rank),
            " needs the items' vectors, and Spark's search has only their codes. Use ",
            Option("rank", "hamming"),
            " or ",
            Option("rank", "soft"),
            ", or Store.search.",
        )
    weights = _weights(store, request)
    extra = [name for name in dict.fromkeys(request.columns) if name not in ("query", "id", "distance")]
    with jobs.explained():
        frame = _opened(codes, [CODE, id_column, *extra])
        order = _order(frame, id_column)
        given = [frames.column(frame, CODE).cast(TYPE), *order, *(frames.column(frame, n) for n in [id_column, *extra])]
        frame = frame.select([column.alias(f"_{place}") for place, column in enumerate(given)])
        ties, shown = frame.columns[1 : 1 + len(order)], frame.columns[1 + len(order) :]
        hits = _nearest(frame, weights, request.k, request.code_radius, ties)
    return hits.select(["query", shown[0], "distance", *shown[1:]]).rename_columns(["query", "id", "distance", *extra])


def _weights(store: Store, request: Request) -> Weights:
    """It reads the hash functions alone, since the store's own items may be too many for its driver to index."""
    with store.searcher.database.reading() as (db, stored):
        stored.modality(name := str(request.modality))
        functions = snapshots.functions(db, changes.versions(db, name, request.last_k, None), name, (), Memory())
    vectors = query_vectors(request.vectors, name, stored, store.searcher.encoders)
    if not functions.normalize:
        warn_of_scale(stored, name, vectors)
    return functions.weigh(vectors, request.rank == "soft")


def _opened(codes: DataFrame | str | os.PathLike[str], needed: list[str]) -> DataFrame:
    if isinstance(codes, str | os.PathLike):
        codes = SparkSession.active().read.parquet(os.fspath(codes))
    if not isinstance(codes, DataFrame):
        raise InputError(f"codes must be a folder of Parquet files or a Spark DataFrame, not a {type(codes).__name__}.")
    if missing := [name for name in needed if name not in codes.columns]:
        raise InputError(f"The codes have no column {missing[0]!r}. The columns are {', '.join(codes.columns[:12])}.")
    return codes


def _order(frame: DataFrame, id_column: str) -> list[Column]:
    """What breaks ties. Neither depends on how Spark cuts the rows into partitions."""
    try:
        place = frame.metadataColumn("_metadata")
        order = [place["file_path"], place["row_index"]]
        frame.select(order)
    except AnalysisException:  # the rows are not those of Parquet files
        return [frames.column(frame, id_column)]
    return order


def _nearest(frame: DataFrame, weights: Weights, k: int, radius: int | None, ties: list[str]) -> pa.Table:
    """The first column of `frame` has the codes. A hit has the other columns, `query` and `distance`."""

    def scanned(rows: pa.RecordBatch) -> pa.Table:
        order = pc.sort_indices(rows, [(name, "ascending") for name in ties]).to_numpy()
        codes = from_column(rows.column(0), weights.signed.shape[1])[order]
        hits, _ = scan.nearest((in_memory(codes),) if len(codes) else (), weights, k, radius)
        found = pa.table(rows.remove_column(0).take(order[hits.arrivals]))
        return found.append_column("query", [hits.queries]).append_column("distance", [hits.distances])

    def parts(batches: jobs.Batches) -> Iterator[pa.Table]:
        return map(scanned, rebatched(batches, SCAN_ROWS))

    def best(a: pa.Table, b: pa.Table) -> pa.Table:
        hits = pa.concat_tables([a, b]).sort_by([(name, "ascending") for name in ["query", "distance", *ties]])
        queries = hits["query"].to_numpy()
        return hits.filter(np.arange(len(hits)) - np.searchsorted(queries, queries) < k)

    hits = jobs.folded(frame, parts, best)
    if hits is None:
        return scanned(pa.RecordBatch.from_pylist([], to_arrow_schema(frame.schema, timezone="UTC")))
    return hits
