"""The one spelling of a label, for chunks and for search filters alike."""

import re
import unicodedata

_WHOLE = re.compile(r"(-?\d+)\.0+")


def spelling(value: object) -> str | None:
    """3, 3.0 and "3" are one label, and so are "cat" and "cat ". None, NaN and blank are no label."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = unicodedata.normalize("NFC", str(value)).strip()
    if value is None or text in ("", "nan", "NaN"):
        return None
    if text.lower() in ("true", "false"):  # a boolean, as each format spells it
        return text.lower()
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text
