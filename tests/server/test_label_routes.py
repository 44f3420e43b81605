from samples import CENTRES, CLASSES, chunk
from test_server import answer, in_process, refusal


def test_a_read_only_server_answers_questions_about_labels(store, path):
    store.ingest(chunk(label=["cat", None, *(CLASSES[number % 3] for number in range(2, 40))]))
    store.add([{"id": own, "label": "cat", "image": CENTRES[2] + 0.5} for own in (50, 51)])
    with in_process(path) as client:

        def post(route, **fields):
            return client.post(route, json={"modality": "image", **fields})

        [best] = answer(post("/classify", vectors=[CENTRES[1].tolist()], k=1))["predictions"]
        assert (best["query"], best["label"], round(best["probability"]), round(best["novelty"])) == (0, "bee", 1, 0)
        assert answer(post("/duplicates", radius=0))["pairs"] == [{"id": "50", "other": "51", "distance": 0}]
        assert [(item["id"], item["suggested"]) for item in answer(post("/audit"))["items"]] == [("0", "ant")]
        assert [(item["id"], item["suggested"]) for item in answer(post("/suggest"))["items"]] == [("1", "bee")]
        assert "takes vectors, not text" in refusal(post("/classify", texts=["query.npy"]))
        assert "exactly one" in refusal(post("/classify"))
