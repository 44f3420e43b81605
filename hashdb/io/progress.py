"""A progress bar on stderr, shown only on a terminal and only once work has lasted a second."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
from tqdm import tqdm


def progress(batches: Iterable[pa.RecordBatch], doing: str, rows: int | None) -> Iterator[pa.RecordBatch]:
    with tqdm(desc=doing, total=rows, unit=" rows", unit_scale=True, disable=None, delay=1, leave=False) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))
