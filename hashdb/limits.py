"""The stated limits. Input past one is refused before any work is done on it."""

MIN_BITS = 8
MAX_BITS = 512
MAX_WIDTH = 8192
MAX_MODALITIES = 16
MAX_CLASSES = 20_000
MAX_LABELS_A_ROW = 1000
#: Of an id or a label, in UTF-8.
MAX_NAME_BYTES = 65_536
#: The scan names an item by a 32-bit position. Deleted items keep theirs.
MAX_ITEMS = 2**32 - 1
MAX_LAST_K = 1000
#: Of `like` and `unlike` together.
MAX_EXAMPLES = 100
MAX_PIXELS = 120_000_000
#: Of a line of text, or of one JSON row.
MAX_LINE_BYTES = 2**24
#: How many times its own size a compressed file may expand to, once that is more than `UNCHECKED_BYTES`.
MAX_EXPANSION = 200
UNCHECKED_BYTES = 2**26
