"""`hashdb.spark.encode`: codes for rows that the store does not hold."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.functions import lit, struct
from pyspark.sql.pandas.functions import arrow_udf

from hashdb.chunks.choices import Choices
from hashdb.errors import InputError
from hashdb.learners.rows import Rows
from hashdb.spark import codes, frames, jobs
from hashdb.steps.census import Census
from hashdb.steps.past import load
from hashdb.steps.rounds import Round
from hashdb.store import Store

T = TypeVar("T")


def encode(
    store: Store,
    dataframe: DataFrame,
    *,
    id_column: str | None = None,
    label_column: str | None = None,
    multi_hot: bool = False,
    modality: Mapping[str, str] | None = None,
) -> DataFrame:
    """The DataFrame with `hashdb_code` added: the codes that an ingest with `train="never"` would store.

    The store is not changed, so a label that it does not know is ignored. The result is lazy, and keeps the hash
    functions that the store has now.
    """
    past = load(store._handle)
    if past.stored is None:
        raise store._handle.missing()
    with jobs.explained():
        first = frames.first_rows(dataframe)
    if not len(first):
        return dataframe.withColumn(codes.CODE, lit(None).cast(codes.TYPE))
    checker = frames.checker(first, Choices.of(id_column, label_column, multi_hot, modality, ()), past.context)
    modalities, given = past.stored.modalities, checker.layout.vectors
    if not (vectors := {name: columns for name, columns in given.items() if name in modalities}):
        raise InputError(
            f"The {frames.NAME} has none of the store's modalities ({', '.join(modalities)}). "
            f"Name the column, as in modality={{{next(iter(modalities))!r}: COLUMN}}."
        )
    checker.layout = replace(checker.layout, vectors=vectors, metadata={})
    first = checker(first, 0)

    # A round that neither trains nor commits, and is told of no labels, leaves only the learner's way of coding.
    this = Round(past, frames.NAME, Census(len(first), widths={name: modalities[name].width for name in vectors}))

    def over(summarise: Callable[[Rows], T], combine: Callable[[T, T], T]) -> T:
        return summarise(this.rows(frames.known_labels(first, this.rows.classes[:0])))

    coder = this.learn(over, "never")

    def code(rows: pa.Array) -> pa.Array:
        batch = frames.known_labels(checker.check(pa.RecordBatch.from_struct_array(rows)), coder.rows.classes)
        return codes.to_column(coder.encode(coder.rows(batch)))

    coded = arrow_udf(code, codes.TYPE)  # type: ignore[call-overload]
    return dataframe.withColumn(codes.CODE, coded(struct(frames.inputs(dataframe, checker.columns))))
