"""The stated limits on one request."""

MAX_BODY_BYTES = 32 * 2**20
#: Also bounds `rerank`.
MAX_K = 1000
MAX_EFFORT = 100
MAX_QUERIES = 100
#: k times the number of queries.
MAX_HITS = 10_000
#: Of `duplicates`. A larger answer is refused.
MAX_PAIRS = 100_000
#: The items of an ingest, or the ids of a delete.
MAX_BATCH = 10_000
MAX_FILTERS = 16
#: The values of an `in` filter, or of a list in metadata.
MAX_VALUES = 1000
#: The columns asked of a search, or the metadata columns of an ingest.
MAX_COLUMNS = 100
MAX_CHARACTERS = 100_000
