"""The two ways in which results reach the driver, each in bounded memory, and Spark's failures in few words.

Spark broadcasts a large function by itself, so a task simply closes over the weights it needs.
"""

import math
import pickle
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import pyarrow as pa
from py4j.protocol import Py4JJavaError  # type: ignore[import-untyped]
from pyspark import StorageLevel, cloudpickle
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame

from hashdb.errors import Error, summary

T = TypeVar("T")
Batches = Iterator[pa.RecordBatch]

#: About how many partial results meet in one task, and at last in the driver.
FAN_IN = 4
#: The driver fetches rows a partition at a time, so they are cut into partitions of about this size.
PARTITION_BYTES = 2**24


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
        total: Any = None
        try:
            for part in parts(batches):
                total = part if total is None else combine(total, part)
        except Error as error:
            total = error
            deque(batches, maxlen=0)  # Spark discards a worker that leaves its input unread
        yield _parcel(cloudpickle.dumps(total))  # type: ignore[no-untyped-call]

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

    def task(batches: Batches) -> Batches:
        for batch in batches:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            yield _parcel(sink.getvalue().to_pybytes())

    # Spark reads the rows once to choose the ranges and once to fill them. They should be computed only once.
    frame.persist(StorageLevel.DISK_ONLY)
    try:
        ordered = frame.repartitionByRange(math.ceil(size / PARTITION_BYTES), "id").sortWithinPartitions("id")
        for (parcel,) in ordered.mapInArrow(task, "parcel binary").toLocalIterator(prefetchPartitions=True):
            yield from pa.ipc.open_stream(parcel)
    finally:
        frame.unpersist()


def _parcel(content: bytes) -> pa.RecordBatch:
    return pa.record_batch({"parcel": pa.array([content], pa.binary())})


@contextmanager
def explained() -> Iterator[None]:
    """Spark's own error stays attached as the cause."""
    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        # The last exception named in a chain of Java and Python traces is the one that began it.
        causes = re.findall(r"^(?:Caused by: |: )?([\w.$]+(?:Error|Exception): .+)", str(error), re.MULTILINE)
        cause = causes[-1][:400] if causes else summary(error)
        raise Error(f"Spark could not finish, and nothing was written. {cause}") from error
