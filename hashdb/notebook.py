"""What a notebook shows of a store, and of a table of its items. Stored text is always escaped."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import pyarrow as pa
from tabulate import tabulate

from hashdb.arrays import to_python

#: A notebook saves what it shows, so more rows or longer cells would bloat it.
MOST_ROWS, MOST_CHARACTERS = 200, 200

_GRID = "display:flex;flex-wrap:wrap;gap:12px"
_CARD = "width:160px;margin:0;font-size:12px;overflow-wrap:anywhere"
_PICTURE = "width:160px;height:160px;margin:0;object-fit:contain;display:block"


@dataclass(frozen=True, repr=False)
class View:
    text: str
    html: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html


def summary(info: Mapping[str, Any]) -> View:
    rows = [(name, f"{info[name]:,}") for name in ("items", "classes", "rounds", "waiting")]
    rows.append(("codes", f"{info['method']}, {info['bits']} bits"))
    for name, own in info["modalities"].items():
        made = f", from {own['content']} by {own['encoder']}" if "encoder" in own else ""
        rows.append((f"modality {name}", f"{own['width']:,} values{made}"))
    rows.append(("metadata", ", ".join(info["metadata"]) or "none"))
    return _table([info["store"], f"collection {info['collection']}"], rows, "")


def items(table: pa.Table, thumbnails: Sequence[bytes | None]) -> View:
    """`thumbnails` are those of the first `MOST_ROWS`. With any, it is a grid for each query."""
    names = table.column_names
    rows = [[*map(_cell, row)] for row in zip(*map(to_python, table[:MOST_ROWS].columns), strict=True)]
    note = f"The first {MOST_ROWS} of {len(table):,} rows." if len(table) > MOST_ROWS else ""
    plain = _table(names, rows, note)
    if not any(thumbnails):
        return plain
    grids: dict[str | None, list[str]] = {}
    for row, jpeg in zip(rows, thumbnails, strict=True):
        fields = dict(zip(names, row, strict=True))
        grids.setdefault(fields.pop("query", None), []).append(_card(fields, jpeg))
    html = "".join(
        f"<p><b>Query {escape(str(query))}</b></p>" * (len(grids) > 1) + f'<div style="{_GRID}">{"".join(cards)}</div>'
        for query, cards in grids.items()
    )
    return View(plain.text, _whole(html, note))


def _card(fields: dict[str, str], jpeg: bytes | None) -> str:
    picture = f'<div style="{_PICTURE}">No picture</div>'
    if jpeg:
        picture = f'<img style="{_PICTURE}" alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}">'
    title = f"<b>{escape(fields.pop('id'))}</b>"
    lines = "".join(f"<br>{escape(name)}: {escape(value)}" for name, value in fields.items() if value)
    return f'<figure style="{_CARD}">{picture}<figcaption>{title}{lines}</figcaption></figure>'


def _table(names: Sequence[str], rows: Sequence[Sequence[str]], note: str) -> View:
    def line(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    html = f"<table><thead>{line('th', names)}</thead><tbody>{''.join(line('td', row) for row in rows)}</tbody></table>"
    return View(f"{tabulate(rows, names, disable_numparse=True)}\n{note}".rstrip(), _whole(html, note))


def _whole(html: str, note: str) -> str:
    """The classes keep Jupyter from setting the text between two prices in dollars as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}{f"<p>{note}</p>" if note else ""}</div>'


def _cell(value: Any) -> str:
    if isinstance(value, list):
        text = ", ".join(map(_cell, value[:MOST_CHARACTERS]))
    elif isinstance(value, float):
        text = f"{value:.4g}" if abs(value) < 1 else str(round(value, 4))
    else:
        text = "" if value is None else str(value)
    return text if len(text) <= MOST_CHARACTERS else f"{text[: MOST_CHARACTERS - 1]}…"
