"""A DataFrame's rows on their way: to a task as checked batches, and back to the driver in bounded memory.

Spark broadcasts a large function by itself, so a task simply closes over the weights it needs.
"""

import math
import pickle
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from py4j.protocol import Py4JJavaError  # type: ignore[import-untyped]
from pyspark import StorageLevel, cloudpickle
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame
from pyspark.sql.functions import when
from pyspark.sql.types import UserDefinedType

from hashdb.arrays import whole
from hashdb.errors import Error, InputError, summary
from hashdb.io.batches import Checker, checker_for
from hashdb.io.hints import ColumnOptions, Context
from hashdb.io.source import READ_ROWS, Source
from hashdb.io.types import BadCell

#: What errors and `hashdb_rounds` call the source.
NAME = "Spark DataFrame"

T = TypeVar("T")
Batches = Iterator[pa.RecordBatch]

#: About how many partial results meet in one task, and at last in the driver.
FAN_IN = 4
#: The driver fetches rows a partition at a time, so they are cut into partitions of about this size.
PARTITION_BYTES = 2**24


class ClusterChecker(Checker):
    """Names a bad row by its id alone, since a DataFrame's rows have no numbers."""

    @property
    def columns(self) -> list[str]:
        """Those of the DataFrame that it reads."""
        schema = self.schema
        vectors = [column for run in schema.vectors.values() for column in run]
        return [*([schema.id] if schema.id else []), *schema.labels, *vectors, *schema.metadata.values()]

    def without_metadata(self) -> "ClusterChecker":
        return replace(self, schema=replace(self.schema, metadata={}))

    def check(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """`batch` begins with `columns`, under any names."""
        return self(pa.record_batch(batch.columns[: len(self.columns)], names=self.columns), 0)

    @contextmanager
    def locating(self, columns: list[str], first_row: int, known_ids: pa.Array | None = None) -> Iterator[None]:
        with super().locating(columns, first_row, known_ids):
            try:
                yield
            except BadCell as bad:
                column = " to ".join(map(repr, columns[:1] + columns[1:][-1:]))
                which = f", id {known_ids[bad.row].as_py()!r}" if known_ids is not None and self.schema.id else ""
                raise InputError(f"{self.name}, column {column}{which}: {bad}.") from None


def column(frame: DataFrame, name: str) -> Column:
    """Quoted, so that a dot in the name does not mean a field."""
    return frame["`" + name.replace("`", "``") + "`"]


def inputs(frame: DataFrame, names: Sequence[str]) -> list[Column]:
    """These columns, named by position: Spark's Arrow functions do not take every name. ML vectors become arrays."""
    kinds = {field.name: field.dataType for field in frame.schema}

    def plain(name: str) -> Column:
        if isinstance(kinds[name], UserDefinedType) and kinds[name].typeName() == "vectorudt":
            from pyspark.ml.functions import vector_to_array

            return when(column(frame, name).isNotNull(), vector_to_array(column(frame, name)))
        return column(frame, name)

    return [plain(name).alias(f"_{place}") for place, name in enumerate(names)]


def first_rows(frame: DataFrame) -> pa.RecordBatch:
    """The rows by which the columns get their roles."""
    if not isinstance(frame, DataFrame):
        raise InputError(f"Expected a Spark DataFrame, not a {type(frame).__name__}. Store.ingest takes other chunks.")
    first = frame.select(inputs(frame, frame.columns)).limit(READ_ROWS).toArrow()
    return pa.record_batch([whole(values) for values in first.columns], names=frame.columns)


def checker(first: pa.RecordBatch, asked: ColumnOptions, context: Context) -> ClusterChecker:
    schema = checker_for(Source(NAME, [first]), first, asked, context).schema
    for name, content in schema.contents.values():
        raise InputError(
            f"{NAME}, column {name!r}: it holds {content}, and hashdb.spark runs no encoder. "
            "Add a column of vectors, or use Store.ingest."
        )
    return ClusterChecker(NAME, schema, context)


def known_labels(batch: pa.RecordBatch, classes: pa.Array) -> pa.RecordBatch:
    """A checked batch without the labels that are not among `classes`."""
    labels = batch["labels"]
    known = pc.is_in(labels.flatten(), classes).to_numpy(zero_copy_only=False)
    offsets = labels.offsets.to_numpy()
    starts = np.r_[0, known.cumsum()][offsets - offsets[0]].astype(np.int32)
    kept = pa.ListArray.from_arrays(starts, labels.flatten().filter(known))
    return batch.set_column(batch.schema.get_field_index("labels"), "labels", kept)


def folded(frame: DataFrame, parts: Callable[[Batches], Iterable[T]], combine: Callable[[T, T], T]) -> T | None:
    """Combines the `parts` of every partition. None if there are none.

    A user's mistake travels as a result. Raised in a task, it would be retried and then buried in a Java trace.
    """

    def merged(a: Any, b: Any) -> Any:
        if a is None or isinstance(b, Error):
            return b
        if b is None or isinstance(a, Error):
            return a
        try:
            return combine(a, b)
        except Error as error:
            return error

    def task(batches: Batches) -> Batches:
        try:
            total = reduce(merged, parts(batches), None)
        except Error as error:
            total = error
            deque(batches, maxlen=0)  # Spark discards a worker that leaves its input unread
        yield _parcel(total)

    results = frame.mapInArrow(task, "parcel binary").rdd
    depth = max(1, math.ceil(math.log(max(results.getNumPartitions(), 1), FAN_IN)))
    result: T | Error | None = results.treeAggregate(
        None, lambda total, row: merged(total, pickle.loads(row[0])), merged, depth
    )
    if isinstance(result, Error):
        raise result
    return result


def in_id_order(frame: DataFrame, size: float) -> Iterator[pa.RecordBatch]:
    """Every row, sorted by `id`. `size` is about how many bytes they take."""
    # Spark reads the rows once to choose the ranges and once to fill them. They should be computed only once.
    frame.persist(StorageLevel.DISK_ONLY)
    try:
        ordered = frame.repartitionByRange(math.ceil(size / PARTITION_BYTES), "id").sortWithinPartitions("id")
        parcels = ordered.mapInArrow(lambda batches: map(_parcel, batches), "parcel binary")
        for (parcel,) in parcels.toLocalIterator(prefetchPartitions=True):
            yield pickle.loads(parcel)
    finally:
        frame.unpersist()


def _parcel(value: object) -> pa.RecordBatch:
    content = cloudpickle.dumps(value)  # type: ignore[no-untyped-call]
    return pa.record_batch({"parcel": pa.array([content], pa.binary())})


@contextmanager
def explained() -> Iterator[None]:
    """Spark's failures in few words. Its own error stays attached as the cause."""
    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        # The last exception named in a chain of Java and Python traces is the one that began it.
        causes = re.findall(r"^(?:Caused by: |: )?([\w.$]+(?:Error|Exception): .+)", str(error), re.MULTILINE)
        cause = causes[-1][:400] if causes else summary(error)
        raise Error(f"Spark could not finish, and nothing was written. {cause}") from error
