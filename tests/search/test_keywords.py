"""Keyword search, against BM25 written out here over what SQL says the store holds."""

import json
import math
import os
import resource
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest
import tantivy
from fastapi.testclient import TestClient
from samples import CENTRES, bare, chunk, pairs, saved

import hashdb
from hashdb.index.keywords import bm25, postings
from hashdb.server import access, app

#: None is changed by stemming.
WORDS = [f"{a}{b}{c}x" for a in "bdk" for b in "aou" for c in "lmnp"]
QUERY = "balx dunx kupx"


def titled(first_id, rows):
    random = np.random.default_rng(first_id)
    chances = (chances := 1 / np.arange(1, len(WORDS) + 1)) / chances.sum()
    titles = [" ".join(random.choice(WORDS, size, p=chances)) or None for size in random.integers(0, 12, rows)]
    return chunk(first_id, rows, title=titles)


def by_hand(path, words=QUERY, k=20, where="true"):
    rows = bare(path, f"SELECT id, title, {where} FROM hashdb_entries WHERE title IS NOT NULL ORDER BY arrival")
    texts = [title.split() for _, title, _ in rows]
    mean, scores = np.mean([*map(len, texts)]), np.zeros(len(rows))
    for word in words.split():
        counts = np.array([text.count(word) for text in texts])
        rarity = math.log(1 + (len(texts) - np.count_nonzero(counts) + 0.5) / (np.count_nonzero(counts) + 0.5))
        scores += rarity * counts * 2.2 / (counts + 1.2 * (0.25 + 0.75 * np.array([*map(len, texts)]) / mean))
    order = [row for row in np.argsort(-scores.round(9), kind="stable") if scores[row] and rows[row][2]]
    return [(rows[row][0], pytest.approx(-scores[row])) for row in order[:k]]


def found(store, words=QUERY, k=20, **options):
    return pairs(store.search(keywords=words, k=k, **options))


def ids(hits):
    return hits["id"].to_pylist()


def keyword_files(path):
    return sorted(Path(f"{path}.index", "main").glob("terms-*"))


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    hashdb.connect(path := tmp_path_factory.mktemp("large") / "store.duckdb").ingest(titled(0, 1000))
    return path


@pytest.fixture(scope="module")
def small_file(tmp_path_factory):
    hashdb.connect(path := tmp_path_factory.mktemp("small") / "store.duckdb").ingest(titled(0, 300))
    return path


@pytest.fixture
def large(large_file, path):
    shutil.copy(large_file, path)
    with hashdb.connect(path) as store:
        yield store


def test_scores_are_those_of_the_live_items_after_every_kind_of_write(store, path, monkeypatch):
    monkeypatch.setattr(postings, "BLOCK_BYTES", 5000)
    writes = [
        lambda: store.ingest(titled(0, 600)),
        lambda: store.add(titled(600, 30)),
        lambda: store.delete(where="contains(title, 'kupx') AND id % 2 = 0"),
        lambda: store.delete(where="id % 5 = 0"),
        lambda: store.update({"id": 3, "title": QUERY}),
        lambda: store.update({"id": 3, "label": "fox"}),
        lambda: store.add(titled(5, 10), on_conflict="replace"),
        store.compact,
    ]
    for write in writes:
        write()
        assert found(store) == by_hand(path)
    assert found(store)[0][0] == 3
    store.delete(where="id % 7 = 0")
    store.add(titled(700, 9))
    answers = [found(store, words, 200) for words in (QUERY, " ".join(WORDS), '"balx bamx" banx')]
    store.close()
    shutil.rmtree(f"{path}.index")
    store = hashdb.connect(path)
    assert [found(store, words, 200) for words in (QUERY, " ".join(WORDS), '"balx bamx" banx')] == answers
    store.delete(where="true")
    assert found(store) == []


def test_the_best_few_have_the_scores_that_tantivy_gives_one_index_of_the_same_texts(large, path, monkeypatch):
    monkeypatch.setattr(bm25, "MANY_ROWS", 0)
    (builder := tantivy.SchemaBuilder()).add_text_field("title")
    with (index := tantivy.Index(builder.build())).writer(num_threads=1) as writer:
        for (title,) in bare(path, "SELECT title FROM hashdb_entries WHERE title IS NOT NULL"):
            writer.add_document(tantivy.Document(title=title))
    index.reload()
    random = np.random.default_rng(0)
    for size, k in random.integers(1, 12, (40, 2)).tolist():
        words = " ".join([*random.choice(WORDS[:20], size, replace=False)])
        scores = [score for score, _ in index.searcher().search(index.parse_query(words), k).hits]
        assert [-distance for _, distance in found(large, words, k)] == pytest.approx(scores, rel=1e-5)


@pytest.mark.parametrize("where", ["year > 2003", "id % 40 = 0", "id = 17", "false", "NOT contains(title, 'kupx')"])
def test_a_filter_applies_before_the_top_k(large, path, where, monkeypatch):
    monkeypatch.setattr(bm25, "MANY_ROWS", 0)
    assert found(large, where=where) == by_hand(path, where=where)


def test_labels_rounds_pages_and_batches_work_as_in_any_search(store, path):
    store.ingest(titled(0, 100))
    store.ingest(titled(100, 100))
    assert found(store, label="bee", as_of=1) == by_hand(path, where="labels = ['bee'] AND round = 1")
    assert found(store, k=5, offset=15) == by_hand(path)[15:]
    assert found(store, k=10**9) == by_hand(path, k=None)
    batch = store.search(keywords=["dunx", "absent", "kupx"], k=2, columns="title")
    assert (batch["query"].to_pylist(), pairs(batch)[2:]) == ([0, 0, 2, 2], by_hand(path, "kupx", 2))


@pytest.mark.parametrize(
    "options",
    [{"rank": "hamming"}, {"rank": "soft"}, {"rank": "cosine", "exact": True}, {"rank": "blend"}, {"rerank": 80}],
)
@pytest.mark.parametrize("where", ["true", "year > 2010"])
def test_fusion_adds_the_reciprocal_places_in_both_rankings(small_file, options, where):
    store, path = hashdb.connect(small_file), small_file
    hits = store.search("image", CENTRES[:2], keywords=[QUERY, "dunx"], where=where, **options).to_pylist()
    for number, words in enumerate([QUERY, "dunx"]):
        shares = np.zeros(300)
        near = ids(store.search("image", CENTRES[number], 50, where=where, **options))
        matches = [item for item, _ in by_hand(path, words, 50, where)]
        shares[near] += 11 / (11 + np.arange(len(near)))
        shares[matches] += 61 / (61 + np.arange(len(matches)))
        order = np.lexsort(([[*near, item].index(item) for item in range(300)], -shares.round(12)))
        best = [(item, pytest.approx(1 - shares[item] / 2)) for item in order[:10]]
        assert [(hit["id"], hit["distance"]) for hit in hits if hit["query"] == number] == best


def test_the_only_item_with_a_code_comes_first_or_second_however_far_its_vector_is(store):
    store.ingest(chunk(rows=300, title=[f"error E-{row}" for row in range(300)]))
    assert 200 not in ids(store.search("image", CENTRES[0], 100, rank="cosine"))
    assert 200 in ids(store.search("image", CENTRES[0], 2, rank="cosine", keywords="e200"))


def test_a_search_by_id_leaves_the_item_out_of_both_rankings(store):
    store.ingest(chunk(title=["visa", "visa", *["other"] * 38]))
    assert ids(store.search(id=[0, 1], keywords="visa", k=1)) == [1, 0]
    assert 0 not in ids(store.search(id=0, keywords="visa", k=40))


#: Keywords, a text that they find, and one that they do not.
MATCHES = [
    ("nike", "Nike™ Air", "Niketown"),
    ('"nike air"', "Nike® Air", "air Nike"),
    ("izmir", "İZMİR", "Ankara"),
    ("ISPARTA", "\u0131sparta", "Sparta"),
    ("strasse", "Straße", "Strauss"),
    ("CREME", "Cre\u0300me", "cream"),
    ("lodz", "Łódź", "lode"),
    ("ΟΔΟΣ", "οδός", "ωδή"),
    ("еж", "Ёж", "уж"),
    ("مدرسة", "مَدْرَسَـة", "مدرس"),
    ("שלום", "שָׁלוֹם", "שלג"),
    ("किताब", "मेरी किताब", "कातिब"),
    ("학교", "학교에서 만나요", "수학 교실"),
    ("도서관을", "도서관에", "관도"),
    ("แมว", "ฉันรักแมวมาก", "แม่มาวันนี้"),
    ("กรุงเทพน่าอยู่", "กรุงเทพมหานคร", "กรุงศรี"),
    ("上海", "在上海的天气", "海上"),
    ("猫", "小猫", "小狗"),
    ("ガス", "ｶﾞｽ代", "カスタム"),
    ("iphone", "新iPhone手机", "phone"),
    ("C#", "Learning C#.", "C++ and C"),
    ("c++", "C++17", "C#"),
    ("office", "o\ufb03\xadce", "off ice"),
    ("co2", "CO₂", "co"),
    ("einstein", "Einstein¹", "stein"),
    ("d", "vitamin D", "vitamin C"),
    ('"the who"', "The Who live", "who the"),
    ("shoe", "running shoes", "horseshoe"),
    ("ab1234", "Filter AB\u20111234", "AB 1234"),
    ('"filter ab 1234 spare"', "Filter AB-1234, spare", "Filter AB-9 1234 spare"),
    ("“red wine”", "a glass of Red\nWine", "wine red, or red dry wine"),
    ('"very very good"', "very very very good", "very good, very"),
    ('"北京大学"', "北京大学生", "北京的大学"),
    ('12" or 14" pan', "or", "pane"),
    ('title:"-boots^ (* [', "boots", "row"),
    ("rome", '{"city": ["a\\nRome", null, "\\ud800"]}', '{"rome": true}'),
    ("2031", '{"year": 2031}', '{"2031": 1}'),
    ("oslo", "{oslo}", "{}"),
]


@pytest.fixture(scope="module")
def catalogue():
    titles = [text for _, *texts in MATCHES for text in texts]
    (store := hashdb.connect(":memory:")).ingest(chunk(rows=len(titles), title=titles))
    return store


@pytest.mark.parametrize("place", range(len(MATCHES)), ids=[ascii(words) for words, *_ in MATCHES])
def test_keywords_find_a_word_however_it_is_written_and_no_other(catalogue, place):
    assert {*ids(catalogue.search(keywords=MATCHES[place][0], k=100))} & {2 * place, 2 * place + 1} == {2 * place}


@pytest.mark.parametrize("words", ["ant", "", '""', "\0 \x1d\x1e \ud800 " + "x" * 100_000], ids=range(4))
def test_a_label_or_a_query_without_words_finds_nothing(catalogue, words):
    assert ids(catalogue.search(keywords=words)) == []


def test_nested_text_is_searched_and_a_phrase_stays_within_one_string(store):
    def rows(first_id):
        parts = [None, [{"name": "seal", "sizes": ["wide", None]}, None], [{"name": None, "sizes": ["red wine"]}]]
        extra = pa.array([[("colour", "teal")], None, []], pa.map_(pa.string(), pa.string()))
        maker = [{"city": {"name": "Oslo"}, "year": 1}, None, {"city": None, "year": 2}]
        tags = [["red", "wine"], ["dry", "red"], None]
        return chunk(first_id, 3, tags=tags, title=[None, "wine", ""], maker=maker, parts=parts, extra=extra)

    store.ingest(rows(0))
    store.add(rows(3))
    expected = {"oslo": 0, "teal": 0, "seal": 1, "wide": 1, '"red wine"': 2}
    assert {words: ids(store.search(keywords=words)) for words in expected} == {
        words: [row, row + 3] for words, row in expected.items()
    }
    assert ids(store.search(keywords="city name sizes colour")) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keywords": 7}, "must be a string"),
        ({"keywords": {"title": "a"}}, "must be a string"),
        ({"keywords": "a", "radius": 1}, "radius does not go with keywords"),
        ({"keywords": "a", "rerank": 5}, "need a query"),
        ({"keywords": "a", "modality": "sound"}, "no modality 'sound'"),
        ({"keywords": ["a", "b"], "modality": "image", "vectors": CENTRES[:3]}, "2 strings for 3 queries"),
    ],
)
def test_a_wrong_request_is_named(catalogue, options, message):
    with pytest.raises(hashdb.InputError, match=message):
        catalogue.search(**options)


def test_a_store_without_text_says_so_until_it_has_some(store):
    store.ingest(chunk())
    with pytest.raises(hashdb.InputError, match="text metadata"):
        store.search(keywords="visa")
    store.update({"id": 7, "note": "visa"})
    assert ids(store.search(keywords="visa")) == [7]


def test_the_first_search_leaves_files_that_writes_keep_current_and_compact_erases(large, path):
    path.chmod(0o640)
    large.ingest(chunk(20_000, 1, title=["zzqqjjx"]), train="never")
    assert keyword_files(path) == []
    assert found(large) == by_hand(path)
    large.ingest(titled(30_000, 200), train="never")
    large.add(chunk(40_000, 2, title=[QUERY, None]))
    large.add(chunk(40_002, 2, title=[None, QUERY]))
    assert {stat.S_IMODE(file.stat().st_mode) for file in keyword_files(path)} == {0o640}
    expected = by_hand(path)
    with duckdb.connect(path):  # which keeps every other process out
        assert in_a_process(path) == expected

    def holders():
        return sum(postings.keys_of(["zzqqjjx"]).tobytes() in file.read_bytes() for file in keyword_files(path))

    large.delete(20_000)
    assert holders() and found(large, "zzqqjjx") == []
    large.compact()
    assert keyword_files(path) and not holders()


def in_a_process(path, *before, script="", **options):
    script += f"""
import hashdb, json, sys
hits = hashdb.connect(sys.argv[1], read_only=True, timeout=5).search(keywords={QUERY!r}, k=20)
print(json.dumps([hits["id"].to_pylist(), hits["distance"].to_pylist()]))"""
    result = subprocess.run([*before, sys.executable, "-c", script, path], capture_output=True, **options)
    assert result.returncode in (0, -9), result.stderr
    return result.stdout and [*zip(*json.loads(result.stdout), strict=True)]


@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_damaged_file_is_made_again(large, path, harm):
    found(large)
    file = max(keyword_files(path), key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.unlink()
    if harm != "delete":
        file.write_bytes(content if harm == "flip" else content[:500])
    assert found(hashdb.connect(path)) == by_hand(path)
    assert not file.exists()


def test_an_index_by_another_analysis_is_made_again(large, path, monkeypatch):
    found(large)
    [file] = keyword_files(path)
    monkeypatch.setattr(postings, "LAYOUT", "later")
    assert found(hashdb.connect(path)) == by_hand(path)
    assert not file.exists()


def test_on_a_full_disk_the_keywords_are_indexed_in_memory(large, path):
    large.search(id=0)
    assert in_a_process(path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))) == by_hand(path)
    assert keyword_files(path) == []


def test_a_folder_that_cannot_be_written_serves_its_keywords(large, path, tmp_path):
    expected = found(large)
    plain_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    subprocess.run(["chmod", "-R", "a-w", f"{path}.index"], check=True)
    with duckdb.connect(path):
        assert in_a_process(path, *plain_user) == expected
    subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)


def test_threads_search_while_another_writes(large):
    def search(number):
        large.add(chunk(20_000 + number, 1, title=[f"own{number}x"]))
        return ids(large.search(keywords=f"own{number}x"))

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(search, range(8))] == [[20_000 + number] for number in range(8)]


def test_without_the_extra_only_a_search_by_keywords_fails(large, path):
    found(large)
    script = f"""import sys; sys.modules["tantivy"] = None
import hashdb
store = hashdb.connect(sys.argv[1])
store.add({{"id": -1, "image": {CENTRES[0].tolist()}, "title": "visa"}})
store.search(id=-1)
store.search(keywords="visa")"""
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert result.stderr.endswith('pip install ".[keywords]"\n')
    assert ids(large.search(keywords="visa")) == [-1]


def test_a_store_that_is_not_searched_by_keywords_never_loads_the_engine(large, path):
    script = f"""import hashdb, sys
store = hashdb.connect(sys.argv[1])
store.ingest({{"id": [-1], "image": [{CENTRES[0].tolist()}], "title": ["visa"]}})
store.search(id=-1, columns="title")
print([name for name in sys.modules if "tantivy" in name or name.endswith(".keywords")])"""
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "[]\n"
    assert keyword_files(path) == []


def test_the_command_and_the_route_give_the_librarys_answers(cli, store, tmp_path):
    store.ingest(saved(titled(0, 100), tmp_path / "c.parquet"))
    client = TestClient(app.create(store, access.Access(), False), base_url="http://localhost")
    for flags, fields in (([], {}), (["--id", 4], {"id": 4})):
        expected = ids(store.search(keywords=QUERY, **fields))
        assert [row["id"] for row in cli.rows("query", "--keywords", QUERY, *flags)] == expected
        hits = client.post("/search", json={"keywords": QUERY, **fields}).json()["hits"]
        assert [int(hit["id"]) for hit in hits] == expected
