"""From text to terms, for items and queries alike. A change here needs a new `LAYOUT` in `postings.py`."""

import re
import unicodedata
from functools import cache

from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

#: Scripts in which a space does not end a word. Each character is a term, and a word is found as a phrase of them.
CJK = "\u3005\u3041-\u309f\u30a1-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7a3\U00020000-\U0003ffff"
SOUTHEAST_ASIAN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
#: The term after a run of those, which keeps the next run from being read as more of the same word.
RUN_END = "\x1d"
#: Starts the extra term of a code, which has no position of its own.
JOINED = "\x1e"

_UNUSUAL = re.compile(r"[^\n -~]+")
_RUN = re.compile(f"[{CJK}{SOUTHEAST_ASIAN}]+")
_CODE = re.compile(r"(?<![^\W_])[^\W_]++(?:[-_./][^\W_]++)+")
_JOINT, _DIGIT = re.compile(r"[-_./]"), re.compile(r"\d")
#: Below this, a combining mark is an accent or a vowel point that writers may leave out. In Indic scripts it is not.
_DEVANAGARI = "\u0900"
_TATWEEL, _ZERO_WIDTH_SPACE = "\u0640", "\u200b"

_ANALYZER = (
    TextAnalyzerBuilder(Tokenizer.regex(rf"[\n{RUN_END}]|\pL(?:\+\+|#)|{JOINED}?[\pL\pN\pM]+"))
    .filter(Filter.ascii_fold())
    .filter(Filter.stemmer("english"))
    .build()
)


def folded(text: str) -> str:
    """Unicode's compatibility form, without case or accents."""
    return unicodedata.normalize("NFC", _UNUSUAL.sub(lambda run: "".join(map(_folded_character, run[0])), text)).lower()


def terms(text: str) -> list[str]:
    """Of folded text. A line feed is a term too, so that one call can serve many texts."""
    return _ANALYZER.analyze(_CODE.sub(_with_joined, _RUN.sub(lambda run: f" {' '.join(run[0])} {RUN_END}", text)))


def _with_joined(code: re.Match[str]) -> str:
    """AB-1234 also gives ab1234, so that it outranks a text with the parts far apart."""
    return f"{JOINED}{_JOINT.sub('', code[0])} {code[0]}" if _DIGIT.search(code[0]) else code[0]


@cache
def _folded_character(given: str) -> str:
    kind, is_raised = unicodedata.category(given), unicodedata.decomposition(given).startswith("<super>")
    if given in (RUN_END, JOINED, _ZERO_WIDTH_SPACE) or kind == "Cs" or (kind == "So" and is_raised):  # such as ™
        return " "
    if kind == "Cf" or given == _TATWEEL or unicodedata.name(given, "").startswith("VARIATION SELECTOR"):
        return ""
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", given).casefold())
    plain = "".join(part for part in parts if part >= _DEVANAGARI or unicodedata.category(part) != "Mn")
    # A footnote's ¹ is no part of its word, and CO₂ is still found as the code co2.
    return "-" if kind == "Pd" else f"-{plain}-" if kind == "No" else plain
