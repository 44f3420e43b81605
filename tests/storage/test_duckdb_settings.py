"""An application's DuckDB settings change nothing that a store holds or answers."""

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import CENTRES, chunk, pairs

import hashdb

QUERY = CENTRES[0].tolist()
SETTINGS = {
    "order": {"default_order": "desc", "default_null_order": "nulls_first", "preserve_insertion_order": False},
    "text": {"default_collation": "nocase", "preserve_identifier_case": False},
    "numbers": {"integer_division": True, "ieee_floating_point_ops": False, "disable_timestamptz_casts": True},
    "views": {"arrow_output_version": "1.5", "arrow_output_list_view": True, "produce_arrow_string_view": True},
    "buffers": {"arrow_large_buffer_size": True, "arrow_lossless_conversion": True},
}


def life_cycle(connection, store, folder):
    """All that it shows. Its ids, labels and modalities come in pairs that differ only in case."""

    def rows(letter, first):
        made = chunk(first, rows=12, id=[f"{letter}{n}" for n in range(12)], label=["ant", "Ant", "bee"] * 4)
        return made.append_column("other", made["image"][::-1]).append_column("Sold", pa.array([True, False] * 6))

    def sql(query, *parameters):
        return connection.execute(query, parameters).fetchall()

    store.ingest(rows("a", 0), modality={"Image": "other"})
    store.ingest(rows("A", 100))
    store.update({"id": ["a1", "A2"], "label": ["Ant", "ant"], "year": [1, 2]})
    store.delete("a3")
    store.verify()
    hits, similar = store.search("image", QUERY, columns="*"), store.search(id="A1")
    assert sql("FROM hashdb_search('image', ?)", QUERY) == pairs(hits)
    assert sql("FROM hashdb_similar('A1')") == pairs(similar)
    with pytest.raises(duckdb.Error, match="no modality IMAGE"):
        sql("FROM hashdb_search('IMAGE', ?)", QUERY)
    return [
        hits,
        similar,
        store.search("Image", QUERY, label="Ant", rerank=10),
        store.rounds()["rows"],
        [pq.read_table(file) for file in store.export(folder)],
        sql("FROM hashdb_encode('Image', ?)", QUERY),
        sorted(sql("FROM hashdb_functions")),
    ]


def lived(folder, settings, by_path=False):
    with duckdb.connect(folder / "store.duckdb") as connection:
        for name, value in settings.items():
            connection.execute(f"SET GLOBAL {name} = '{value}'")
        current = "SELECT " + ", ".join(f"current_setting('{name}')" for name in [*settings, "threads"])
        before = connection.execute(current).fetchall()
        store = hashdb.connect(folder / "store.duckdb" if by_path else connection, method="oh-els", bits=16)
        shown = life_cycle(connection, store, folder / "export")
        assert connection.execute(current).fetchall() == before
        return shown


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return lived(tmp_path_factory.mktemp("usual"), {})


@pytest.mark.parametrize("by_path", [False, True], ids=["its connection", "its instance"])
def test_a_store_lives_the_same_life_under_an_applications_settings(usual, tmp_path, by_path):
    settings = {name: value for some in SETTINGS.values() for name, value in some.items()}
    assert lived(tmp_path, settings, by_path) == usual


def test_a_locked_configuration_is_refused_only_if_it_would_change_answers(path):
    with duckdb.connect(path) as connection:
        connection.execute("SET preserve_insertion_order = false; SET lock_configuration = true")
        assert hashdb.connect(path, method="cph", bits=16).ingest(chunk()).round == 1
    with duckdb.connect(path) as connection:
        connection.execute("SET default_order = 'desc'; SET lock_configuration = true")
        with pytest.raises(hashdb.StoreError, match=r"default_order.*locked"):
            hashdb.connect(connection)
