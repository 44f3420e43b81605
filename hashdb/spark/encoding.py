"""`hashdb.spark.encode`: codes for rows that the store does not hold."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.functions import lit, struct
from pyspark.sql.pandas.functions import arrow_udf

from hashdb.errors import InputError
from hashdb.io.hints import ColumnOptions
from hashdb.spark import codes, frames, jobs
from hashdb.store import Store
from hashdb.write.fit import untrained_coder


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
    state = store.writer.state()
    modalities = state.require_store().modalities
    with jobs.explained():
        first = frames.first_rows(dataframe)
    if not len(first):
        return dataframe.withColumn(codes.CODE, lit(None).cast(codes.TYPE))
    checker = frames.checker(first, ColumnOptions.of(id_column, label_column, multi_hot, modality, ()), state.context)
    given = checker.schema.vectors
    if not (vectors := {name: columns for name, columns in given.items() if name in modalities}):
        raise InputError(
            f"The {frames.NAME} has none of the store's modalities ({', '.join(modalities)}). "
            f"Name the column, as in modality={{{next(iter(modalities))!r}: COLUMN}}."
        )
    checker.schema = replace(checker.schema, vectors=vectors, metadata={})
    widths = {name: modalities[name].width for name in vectors}
    coder = untrained_coder(state, widths, checker(first, 0))

    def code(rows: pa.Array) -> pa.Array:
        batch = frames.known_labels(checker.check(pa.RecordBatch.from_struct_array(rows)), coder.rows.classes)
        return codes.to_column(coder.encode(coder.rows(batch)))

    coded = arrow_udf(code, codes.TYPE)  # type: ignore[call-overload]
    return dataframe.withColumn(codes.CODE, coded(struct(frames.inputs(dataframe, checker.columns))))
