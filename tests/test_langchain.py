"""LangChain's own standard suite, and what it leaves out."""

import datetime
from typing import get_args

import numpy as np
import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_tests.integration_tests import VectorStoreIntegrationTests

import hashdb
from hashdb.langchain import HashDB
from hashdb.settings import Rank


class TestStandardSuite(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, path):
        documents = HashDB(self.get_embeddings(), path, hold=True)
        with documents.store:
            yield documents


class Letters(Embeddings):
    def embed_documents(self, texts):
        return [*map(self.embed_query, texts)]

    def embed_query(self, text):
        return [float(text.count(letter)) for letter in "abcd"]


METADATAS = [
    {"page": 1, "by": "O'Hara", "price": 10, "at": 2**60, "tags": ["x", 2.0]},
    {"page": "1", "price": 10.0, "at": 2**60 + 1, "size": {"w": 1.5}, "by": None},
    {"page": 2, "a/b.c": True, "by": "Zoë", "price": 10.5, "tags": "x"},
    {},
]


def filled(**options):
    return HashDB.from_texts(["aaaa", "aaaab", "aabb E-404", "cccc"], Letters(), METADATAS, ids=list("wxyz"), **options)


@pytest.fixture(scope="module")
def shelf():
    return filled()


def ids(documents):
    return "".join(document.id for document in documents)


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ({"page": 1}, "w"),
        ({"page": "1"}, "x"),
        ({"by": "O'Hara"}, "w"),
        ({"by": "Zoë", "a/b.c": True}, "y"),
        ({"by": "' OR true --"}, ""),
        ({"') OR true --": 1}, ""),
        ({"a/b.c": 1}, ""),
        ({"page": True}, ""),
        ({"price": 10}, "wx"),
        ({"price": {"$eq": 10.0}}, "wx"),
        ({"price": {"$ne": 10}}, "yz"),
        ({"price": {"$in": [10.5, "10"]}}, "y"),
        ({"page": [1.0, 2]}, "wy"),
        ({"page": {"$nin": [1, 2]}}, "xz"),
        ({"page": {"$in": []}}, ""),
        ({"page": {"$gt": 0}}, "wy"),
        ({"price": {"$gte": 10, "$lt": 10.5}}, "wx"),
        ({"price": {"$gt": 9.6, "$lte": 10}}, "wx"),
        ({"price": {"$between": [10.2, 11]}}, "y"),
        ({"at": {"$gt": 2**60}}, "x"),
        ({"at": 2**60 + 1}, "x"),
        ({"by": {"$gt": "P"}}, "y"),
        ({"by": {"$like": "O%"}}, "w"),
        ({"by": {"$ilike": "z_Ë"}}, "y"),
        ({"by": None}, "xz"),
        ({"by": {"$exists": False}}, "z"),
        ({"tags": {"$contains": 2}}, "w"),
        ({"tags": {"$not_contains": "x"}}, "xyz"),
        ({"size": {"w": {"$lt": 2}}}, "x"),
        ({"$or": [{"page": 2}, {"$and": [{"price": 10}, {"page": "1"}]}], "price": {"$lt": 11}}, "xy"),
        ({"$not": {"price": {"$gt": 10}}}, "wxz"),
        ({"$not": [{"page": 1}, {"page": 2}]}, "xz"),
        ({"price": {"$not": {"$gt": 10}}}, "wxz"),
        ({"tags": ["x", 2.0]}, "wy"),
        ({"size": {}}, ""),
    ],
)
def test_a_filter_matches_metadata_by_value_and_type(shelf, wanted, found):
    assert ids(shelf.similarity_search("a", filter=wanted)) == found


@pytest.mark.parametrize(
    "wanted", [{"page": {"$near": 1}}, {"page": {"$in": "ab"}}, {"page": {"$gt": [1]}}, {"$gt": 1}, {"$and": []}, len]
)
def test_a_filter_that_means_nothing_is_refused(shelf, wanted):
    with pytest.raises(hashdb.InputError, match="filter"):
        shelf.similarity_search("a", filter=wanted)


def test_delete_takes_a_filter_and_never_takes_nothing_for_everything():
    documents = filled()
    assert [documents.delete(), documents.delete(filter={}), documents.delete([], filter={"price": 10})] == [False] * 3
    assert documents.delete(["absent"]) is documents.delete(["x", "y"], filter={"price": 10}) is True
    assert ids(documents.similarity_search("a")) == "wyz"
    assert documents.delete(filter={"page": {"$lte": 1}}) is documents.delete(where="text = 'cccc'") is True
    assert ids(documents.similarity_search("a")) == "y"


def test_the_metadatas_values_are_keywords_and_its_keys_are_not(shelf):
    assert ids(shelf.similarity_search("a", 1, keywords="zoe")) == "y"
    assert ids(shelf.similarity_search("c", 1, keywords="page price")) == "z"


@pytest.mark.parametrize("options", [{"rank": rank} for rank in get_args(Rank)] + [{}, {"keywords": "e404"}], ids=str)
async def test_relevance_falls_from_at_most_1_to_at_least_0(shelf, options):
    found = shelf.similarity_search_with_relevance_scores("aaaa", **options)
    scores = [score for _, score in found]
    assert 1 >= scores[0] > scores[-1] >= 0 and scores == sorted(scores, reverse=True)
    assert await shelf.asimilarity_search_with_relevance_scores("aaaa", **options) == found


def test_a_search_has_the_stores_rank():
    documents = filled(rank="hamming")
    expected = documents.store.search("embedding", [1, 0, 0, 0], 4, rank="hamming")["distance"].to_pylist()
    assert [score for _, score in documents.similarity_search_with_score("a")] == expected
    relevance = [score for _, score in documents.similarity_search_with_relevance_scores("a")]
    assert relevance == [1 / (1 + distance) for distance in expected]


@pytest.mark.parametrize(("pinned", "options"), [({"rank": "l2"}, {}), ({}, {"last_k": 1})], ids=str)
def test_relevance_goes_by_the_rank_that_the_search_had(path, pinned, options):
    filled(database=path)
    documents = HashDB(Letters(), path, **pinned)
    distances = [score for _, score in documents.similarity_search_with_score("a", **options)]
    relevance = [score for _, score in documents.similarity_search_with_relevance_scores("a", **options)]
    assert relevance == [1 / (1 + distance) for distance in distances] and max(distances) > 1


def test_diversity_keeps_what_keywords_found():
    texts = ["a" * 20 + "b" * (row % 8) + "c" * (row // 8) for row in range(64)]
    documents = HashDB.from_texts([*texts, "aabbb E-404"], Letters())
    for weight in 0, 0.5, 1:
        found = documents.max_marginal_relevance_search("a", 3, lambda_mult=weight, keywords="e404")
        assert len({document.id for document in found}) == 3
        assert "aabbb E-404" in [document.page_content for document in found]
    assert documents.max_marginal_relevance_search("a", keywords="e404", filter={"page": 1}) == []


def test_a_retriever_takes_keywords_a_threshold_and_diversity(shelf):
    def found(kind, **options):
        return ids(shelf.as_retriever(search_type=kind, search_kwargs=options).invoke("a"))

    assert found("similarity", k=2) == "wx"
    assert found("similarity", k=2, keywords="e404") == "yw"
    assert found("similarity_score_threshold", score_threshold=0.9) == "wx"
    assert found("similarity", score_threshold=0.9, fetch_k=1) == found("mmr", score_threshold=0.9) == "wx"
    assert found("mmr", k=2, lambda_mult=0.1) == "wz"
    assert shelf.similarity_search_with_score("ab", k=4)[-2][1] == pytest.approx(1 - 1 / np.sqrt(2), abs=0.001)


def test_documents_last_and_what_cannot_be_kept_is_refused_whole(path):
    kept = [Document("abc", id="7", metadata={"tags": ["x", None], "size": {"w": 1.5}}), Document("", id="007")]
    HashDB.from_documents(kept, Letters(), database=path)
    again = HashDB(Letters(), path)
    with pytest.raises(hashdb.InputError, match="JSON"):
        again.add_texts(["a", "b"], [{}, {"at": datetime.date(2020, 1, 1)}])
    with pytest.raises(hashdb.InputError, match="2 texts, 2 metadatas and 1 ids"):
        again.add_texts(["a", "b"], ids=["x"])
    assert again.similarity_search("a") == kept
