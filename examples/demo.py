"""Streams scikit-learn's handwritten digits through the real command line, with classes arriving late.

The digits are the UCI optical recognition set, by E. Alpaydin and C. Kaynak.
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import load_digits

#: The digits below this number have appeared by each round.
KNOWN = (4, 7, 10, 10)


def main(folder: Path) -> None:
    def hashdb(*arguments: str) -> None:
        print("\n$ hashdb", shlex.join(arguments), flush=True)
        subprocess.run(
            [sys.executable, "-m", "hashdb.cli", *arguments, "--db", "digits.duckdb"], cwd=folder, check=True
        )

    pixels, digits = load_digits(return_X_y=True)
    query = np.flatnonzero(digits == 9)[-1]
    waiting = np.delete(np.arange(len(digits)), query)
    for number, known in enumerate(KNOWN, 1):
        rows = waiting[digits[waiting] < known][:450]
        waiting = np.setdiff1d(waiting, rows)
        chunk = {"id": rows, "label": digits[rows], "image": list(pixels[rows]), "ink": pixels[rows].sum(axis=1)}
        pq.write_table(pa.table(chunk), folder / f"day-{number}.parquet")
        hashdb("ingest", f"day-{number}.parquet")

    np.save(folder / "nine.npy", pixels[query])
    hashdb("rounds")
    hashdb("query", "--image", "nine.npy", "-k", "5")
    hashdb("query", "--image", "nine.npy", "-k", "3", "--where", "ink < 280")
    vector = pixels[query].astype(int).tolist()
    hashdb(
        "sql",
        f"SELECT id, distance, label FROM hashdb_distances('image', {vector}) JOIN hashdb_labels USING (id) "
        "ORDER BY distance, arrival LIMIT 5",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
