"""From text to the terms that are indexed and searched for. A change here needs a new `LAYOUT` in `postings.py`."""

import re
import unicodedata

from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

#: A longer run of letters is encoded data, and no word.
MOST_BYTES = 128

#: Chinese and Japanese have no spaces, so each of their characters is a term.
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")
_JOINED = re.compile(r"(?<![^\W_])[^\W_]++(?:[-_./][^\W_]++)+")
_JOINT, _DIGIT = re.compile(r"[-_./]"), re.compile(r"\d")

#: Left out unless they are in capitals, as in "CAN bus". Negations are kept, since they change what is meant.
_COMMON = """a an the this that these those i me my we us our you your he him his she her it its they them their there
am is are was were be been being have has had do does did can could will would should and or but if so than then as at
by for from in into of on to with about what which who how when where"""
_AFTER_APOSTROPHE = "s t m d ll re ve"
_ANALYZER = (
    TextAnalyzerBuilder(Tokenizer.simple())
    .filter(Filter.remove_long(MOST_BYTES))
    .filter(Filter.custom_stopword(f"{_COMMON} {_COMMON.title()} {_AFTER_APOSTROPHE}".split()))
    .filter(Filter.lowercase())
    .filter(Filter.ascii_fold())
    .filter(Filter.stemmer("english"))
    .build()
)


def terms(text: str) -> list[str]:
    """A code such as AB-1234 gives its parts and also ab1234, so that it outranks a text with the parts far apart."""
    if not text.isascii():
        text = _UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFKC", text.encode(errors="replace").decode()))
    if _DIGIT.search(text):
        text = " ".join([text, *(_JOINT.sub("", code) for code in _JOINED.findall(text) if _DIGIT.search(code))])
    return _ANALYZER.analyze(text)
