"""What a notebook is given to show."""

import base64
import re
from html.parser import HTMLParser

import pytest
from samples import CENTRES, chunk

import hashdb

MARKUP = '<script>alert("x")</script><img src=x>'


class Parsed(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_a_store_shows_a_summary_once_it_has_one(store):
    assert store._repr_html_() is None
    store.ingest(chunk(**{MARKUP: [1] * 40}))
    shown = Parsed(store)
    assert {"items": "40", "classes": "3", "modality image": "12 values"}.items() <= dict(
        zip(shown.texts[::2], shown.texts[1::2], strict=True)
    ).items()
    assert shown.texts[-1] == f"year, {MARKUP}"


def test_hits_without_pictures_are_a_table_in_which_markup_stays_text(store):
    store.ingest(chunk(rows=250, title=[MARKUP] * 250))
    shown = Parsed(view := store.show(store.search("image", CENTRES[0], k=3, columns="title")))
    assert (shown.tags.count("tr"), shown.texts.count(MARKUP)) == (4, 3)
    assert not {"script", "img"} & {*shown.tags}
    assert repr(view).count(MARKUP) == 3
    assert Parsed(store.show(store.get(range(250)))).texts[-1] == "The first 200 of 250 rows."
    assert Parsed(store.show(store.get([]))).tags.count("tr") == 1
    with pytest.raises(hashdb.InputError, match="id column"):
        store.show(store.rounds())


def test_hits_with_pictures_are_a_grid_for_each_query(store):
    files = [b"P5 2 2 255 " + bytes([grey] * 4) for grey in (0, 120, 250)]

    def greyness(pictures):
        return [[picture.getpixel((0, 0))[0], 100] for picture in pictures]

    store.ingest({"id": ["black", "grey", MARKUP], "image": files}, encoder={"image": greyness})
    view = store.show(store.search("image", [files[2], files[0]], k=2, rank="cosine"))
    shown, sources = Parsed(view), re.findall(r'base64,([^"]*)', view._repr_html_())
    assert [*map(base64.b64decode, sources)] == store.thumbnails([MARKUP, "grey", "black", "grey"])
    assert (shown.tags.count("img"), shown.texts[:2], "Query 1" in shown.texts) == (4, ["Query 0", MARKUP], True)
