"""A support desk: each new ticket is shown the closed ones most like it, and what agents close is learned from.

Run it with `python examples/support_desk.py`. To keep it free of downloads, a ticket's vector only counts its runs of
three letters. With the encoders extra, give `"text": words` instead, and hashdb embeds them with a real model.
"""

import tempfile
import zlib
from collections import Counter
from pathlib import Path

import numpy as np

import hashdb

CLOSED = {
    "cards": ["My card is lost", "Someone stole my card", "The machine kept my card", "I lost my wallet and card"],
    "refunds": ["I was charged twice", "Please refund this payment", "Where is my refund", "Refund the double charge"],
    "login": ["I forgot my password", "The app rejects my password", "I cannot log in", "Reset my login please"],
}


def embed(words: str) -> np.ndarray:
    runs = [zlib.crc32(words[at : at + 3].lower().encode()) % 256 for at in range(len(words) - 2)]
    return np.bincount(runs, minlength=256)


def open_ticket(store: hashdb.Store, words: str) -> int | str:
    [ticket] = store.add({"text": embed(words), "subject": words, "status": "open", "replies": 0}).ids
    alike = store.search(id=ticket, k=3, rank="blend", where="status = ?", parameters=["closed"], columns="*")
    [(topic, _)] = Counter(labels[0] for labels in alike["labels"].to_pylist()).most_common(1)
    print(f"Ticket {ticket}, {words!r}, is probably {topic}. See {alike['subject'][0].as_py()!r}.")
    return ticket


def close_ticket(store: hashdb.Store, ticket: int | str, topic: str) -> None:
    store.update(where="id = ?", parameters=[ticket], set={"replies": "replies + 1"})
    store.update({"id": ticket, "label": topic, "status": "closed"}, train="later")


def main(folder: Path) -> None:
    with hashdb.connect(folder / "desk.duckdb", hold=True) as store:
        store.add(
            [
                {"label": topic, "text": embed(words), "subject": words, "status": "closed", "replies": 1}
                for topic, tickets in CLOSED.items()
                for words in tickets
            ]
        )
        close_ticket(store, open_ticket(store, "I think I lost my card"), "cards")

        # A topic that the desk has not had before.
        for words in ("Is there a fee abroad", "Can I pay abroad in Spain", "What is the exchange rate abroad"):
            close_ticket(store, open_ticket(store, words), "travel")
        print(f"Trained on {store.train().rows} tickets.")
        ticket = open_ticket(store, "Do I pay a fee abroad")

        # Its customer asks to be forgotten.
        store.delete(ticket)
        store.compact()
        print(f"Backed up {store.info()['items']} tickets to {store.backup(folder / 'friday.duckdb').name}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
