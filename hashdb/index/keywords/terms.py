"""From text to the terms that are indexed and searched for. A change here needs a new `LAYOUT` in `postings.py`."""

import re
import unicodedata

from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

#: A longer run of letters is encoded data, and no word.
MOST_BYTES = 128

#: These scripts have no spaces, so each character is a term.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_ANALYZER = (
    TextAnalyzerBuilder(Tokenizer.regex(rf"[{_UNSPACED}]|[\p{{L}}\p{{M}}\p{{N}}--{_UNSPACED}]+"))
    .filter(Filter.remove_long(MOST_BYTES))
    .filter(Filter.lowercase())
    .filter(Filter.ascii_fold())
    .filter(Filter.stemmer("english"))
    .build()
)
_JOINED = re.compile(r"(?<![^\W_])[^\W_]++(?:[-_./][^\W_]++)+")
_JOINT, _DIGIT = re.compile(r"[-_./]"), re.compile(r"\d")


def terms(text: str) -> list[str]:
    """A code such as AB-1234 gives its parts and also ab1234, so that it outranks a text with the parts far apart."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.encode(errors="replace").decode())
    if _DIGIT.search(text):
        text = " ".join([text, *(_JOINT.sub("", code) for code in _JOINED.findall(text) if _DIGIT.search(code))])
    return _ANALYZER.analyze(text)
