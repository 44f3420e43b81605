"""An analyst's own table, edited by plain SQL, followed by a store in the same file, and joined to its neighbours.

Run it with `python examples/products.py`. For real use, replace `trigrams` by a model's name.
"""

import tempfile
import zlib
from pathlib import Path

import duckdb
import numpy as np
from numpy.typing import NDArray

import hashdb

NEIGHBOURS = """
    SELECT p.text AS product, other.text AS most_like, other.price
    FROM products p JOIN hashdb_features f USING (id), hashdb_nearest('text', f.vector, k := 2) n
    JOIN products other ON other.id = n.id
    WHERE other.id <> p.id ORDER BY p.id
"""


def trigrams(texts: list[str]) -> list[NDArray[np.intp]]:
    """A stand-in for a sentence model: counts of each text's runs of three letters."""
    hashes = ([zlib.crc32(text[at : at + 3].encode()) % 256 for at in range(len(text))] for text in texts)
    return [np.bincount(own, minlength=256) for own in hashes]


with tempfile.TemporaryDirectory() as folder, duckdb.connect(Path(folder, "shop.duckdb")) as connection:
    connection.execute("""
        CREATE TABLE products (id INTEGER, text VARCHAR, price DOUBLE);
        INSERT INTO products VALUES (1, 'trail running shoes', 90), (2, 'steel water bottle', 18),
            (3, 'glass water bottle', 15), (4, 'wool socks', 9), (5, 'cotton socks', 6), (6, 'paper map', 4);
    """)
    store = hashdb.connect(connection, encoder={"text": trigrams})
    store.sync(sql="FROM products")

    connection.execute("""
        UPDATE products SET price = 12 WHERE id = 3;
        UPDATE products SET text = 'thick wool socks' WHERE id = 4;
        DELETE FROM products WHERE id = 6;
        INSERT INTO products VALUES (7, 'road running shoes', 80);
    """)
    report = store.sync()
    print(f"{report.rows} added, {report.updated} updated, {report.deleted} deleted, {report.unchanged} unchanged")

    hashdb.register(connection)
    for product, most_like, price in connection.sql(NEIGHBOURS).fetchall():
        print(f"{product:22}{most_like:22}{price:6.2f}")
