"""What a string of keywords asks for. A clause is the terms that must follow each other, and is mostly one term."""

import re
from collections.abc import Iterator
from itertools import pairwise

from icu4py.breakers import WordBreaker

from hashdb.index.keywords.terms import CJK, JOINED, RUN_END, SOUTHEAST_ASIAN, folded, terms

Clause = tuple[str, ...]

#: After a digit, a quotation mark means inches.
_PHRASE = re.compile(r'(?<!\d)["“„]([^"“”]*)["“”]')
_RUN = re.compile(f"([{CJK}]+)|([{SOUTHEAST_ASIAN}]+)")


def clauses(keywords: str) -> set[Clause]:
    pieces = _PHRASE.split(folded(keywords).replace("\n", " "))
    loose = " ".join(pieces[::2])
    phrases = map(_phrase, [*pieces[1::2], *_unspaced_words(loose)])
    return {*filter(None, phrases), *((term.removeprefix(JOINED),) for term in terms(_RUN.sub(" ", loose)))}


def _phrase(text: str) -> Clause:
    """It may end in the middle of an item's run."""
    found = tuple(term for term in terms(text) if not term.startswith(JOINED))
    return found[:-1] if found[-1:] == (RUN_END,) else found


def _unspaced_words(text: str) -> Iterator[str]:
    """ICU has dictionaries of Thai and its neighbours. Pairs also find names, and Korean nouns before a particle."""
    for cjk, southeast_asian in _RUN.findall(text):
        if southeast_asian:
            yield from WordBreaker(southeast_asian, "und")
        else:
            yield from map("".join, pairwise(cjk)) if len(cjk) > 1 else cjk
