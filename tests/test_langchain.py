"""LangChain's own standard suite, and what it leaves out."""

import datetime

import numpy as np
import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_tests.integration_tests import VectorStoreIntegrationTests

import hashdb
from hashdb.langchain import HashDB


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


@pytest.fixture(scope="module")
def shelf():
    texts = ["aaaa", "aaaab", "aabb E-404", "cccc"]
    metadatas = [{"page": 1, "by": "O'Hara"}, {"page": "1"}, {"page": 2, "a/b.c": True, "by": "Zoë"}, {}]
    return HashDB.from_texts(texts, Letters(), metadatas, ids=list("wxyz"))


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
    ],
)
def test_a_filter_matches_metadata_by_value_and_type(shelf, wanted, found):
    assert ids(shelf.similarity_search("a", filter=wanted)) == found


def test_a_retriever_takes_keywords_a_threshold_and_diversity(shelf):
    def found(kind, **options):
        return ids(shelf.as_retriever(search_type=kind, search_kwargs=options).invoke("a"))

    assert found("similarity", k=2) == "wx"
    assert found("similarity", k=2, keywords="e404") == "yw"
    assert found("similarity_score_threshold", score_threshold=0.9) == "wx"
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
    with pytest.raises(hashdb.InputError, match="use where"):
        again.similarity_search("a", filter={"page": {"$gt": 1}})
    assert again.similarity_search("a") == kept
