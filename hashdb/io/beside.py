"""Sources whose rows go together by their order, as a matrix and the file of its labels do."""

from collections.abc import Sequence
from itertools import chain, zip_longest

import pyarrow as pa

from hashdb.errors import InputError
from hashdb.io.source import READ_ROWS, Batches, Source, rebatched


def side_by_side(sources: Sequence[Source]) -> Source:
    main, notes = sources[0], list[str]()

    def batches() -> Batches:
        streams, done = [rebatched(source.batches, READ_ROWS) for source in sources], 0
        for parts in zip_longest(*streams, fillvalue=()):
            if len(set(map(len, parts))) > 1:
                counts = [done + len(part) + sum(map(len, rest)) for part, rest in zip(parts, streams, strict=True)]
                raise _mismatch(sources, counts)
            if not done:
                notes.extend(chain(*(source.notes for source in sources)))
            schema = pa.schema([field for part in parts for field in part.schema])
            yield pa.record_batch([column for part in parts for column in part.columns], schema=schema)
            done += len(parts[0])

    return Source(main.name, batches(), main.rows, any(source.untyped for source in sources), main.folder, notes)


def _mismatch(sources: Sequence[Source], counts: list[int]) -> InputError:
    other = next(place for place, count in enumerate(counts) if count != counts[0])
    cure = " If its first line is a header, call the column id or label." * (counts[other] == counts[0] + 1)
    return InputError(
        f"{sources[0].name} has {counts[0]:,} rows, but {sources[other].name} has {counts[other]:,}. "
        f"They are matched row by row.{cure * sources[other].untyped}"
    )
