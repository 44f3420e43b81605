"""The part of sql_speed.py that needs an older DuckDB: the extension and `vss` on one connection. It prints JSON."""

import json
import sys
from importlib.resources import files
from pathlib import Path

import duckdb
import numpy as np
from timing import mean_each, side_by_side

#: HNSW is given the first of these at which it has the recall asked for.
EF_SEARCH = (10, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)


def main(extension: str, store: Path, wanted: float) -> None:
    saved = np.load(store.with_name("queries.npz"))
    queries, width = saved["queries"].tolist(), saved["queries"].shape[1]
    connection = duckdb.connect(config={"allow_unsigned_extensions": True, "threads": 1})
    connection.load_extension(extension)
    connection.load_extension(f"{files('duckdb_extension_vss')}/extensions/v{duckdb.__version__}/vss.duckdb_extension")
    connection.execute(f"""ATTACH '{store.with_name("hnsw.duckdb")}' AS peer; ATTACH '{store}' AS store (READ_ONLY);
        USE store; SET hnsw_enable_experimental_persistence = true; SET enable_progress_bar = false;
        CREATE TABLE IF NOT EXISTS peer.arrays AS SELECT id, vector::FLOAT[{width}] AS vector FROM hashdb_features;
        CREATE INDEX IF NOT EXISTS hnsw ON peer.arrays USING HNSW (vector) WITH (metric = 'cosine')""")
    ours = "FROM hashdb_nearest('image', ?, rank := 'cosine')"
    theirs = f"""SELECT id, array_cosine_distance(vector, $1::FLOAT[{width}]) AS distance
        FROM peer.arrays ORDER BY distance LIMIT 10"""
    assert "HNSW" in connection.execute(f"EXPLAIN {theirs}", queries[:1]).fetchall()[0][1], "the index is not used"

    def recall(statement: str) -> float:
        found = ([item for item, _ in connection.execute(statement, [query]).fetchall()] for query in queries)
        return float(np.mean([np.isin(true, ids).mean() for true, ids in zip(saved["true"], found, strict=True)]))

    def timed(statement: str) -> float:
        return mean_each(lambda query: connection.execute(statement, [query]).fetchall(), queries)

    for ef in EF_SEARCH:
        connection.execute(f"SET hnsw_ef_search = {ef}")
        if recall(theirs) >= wanted:
            break
    recalls = {"ours": recall(ours), "theirs": recall(theirs)}
    assert recalls["ours"] >= wanted
    times = side_by_side(lambda: timed(ours), lambda: timed(theirs), turns=5)
    print(json.dumps({"version": duckdb.__version__, "ef": ef, "times": times, **recalls}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
