"""Words for pictures, prompts and pooling. The networks that no small checkpoint has are built here, untrained."""

import json
import shutil
import subprocess
import sys

import duckdb
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from fastapi.testclient import TestClient
from PIL import Image, ImageDraw
from samples import contents
from sentence_transformers import SentenceTransformer

import hashdb
from hashdb import embeddings
from hashdb.embeddings import pretrained
from hashdb.schema import DEFAULT_ENCODERS, RECIPE, Encoder
from hashdb.server import access, app

SIGLIP, E5, MINILM = "google/siglip-base-patch16-224", "intfloat/e5-small-v2", DEFAULT_ENCODERS["text"]
TEXTS = ["hat", "a much longer sentence about a pair of red shoes"]


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number, (colour, shape) in enumerate([("red", "ellipse"), ("blue", "rectangle"), ("green", "ellipse")]):
        getattr(ImageDraw.Draw(picture := Image.new("RGB", (96, 96), "white")), shape)((16, 16, 80, 80), fill=colour)
        picture.save(folder / f"{number}.png")
    return folder


def stored(path):
    return np.array([vector for _, _, vector in contents(path)["features"]])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def folder_of(name):
    return pretrained.locate(Encoder("text", name, ""))[1]


def as_released(path, recipe=1):
    """What a store of that release records."""
    with duckdb.connect(path) as connection:
        connection.execute("UPDATE hashdb_modalities SET recipe = ?", [recipe])


def is_noted(report, recipe=1):
    return any(f"as hashdb 0.{recipe} did" in note for note in report.notes)


def test_words_find_unlabelled_pictures_in_python_on_the_command_line_and_over_http(store, photos, cli):
    store.ingest(photos, encoder={"image": SIGLIP})
    queries = ["a blue square", photos / "2.png", "a red circle"]
    assert store.search("image", queries, k=1, rank="cosine")["id"].to_pylist() == ["1.png", "2.png", "0.png"]
    [hit] = cli.rows("query", "--text", "a green circle", "-k", 1)
    assert (hit["id"], 0.7 < hit["distance"] < 1) == ("2.png", True)
    with pytest.raises(hashdb.InputError, match="does not exist"):
        store.search("image", photos / "absent.png", rank="cosine")
    assert store.search("image", "a red circle") == store.search("image", "a red circle", rank="cosine")

    client = TestClient(app.create(store, access.Access(), False), base_url="http://localhost")
    asked = {"modality": "image", "texts": [*map(str, queries)], "rank": "cosine", "k": 1}
    square, path_as_words, _ = client.post("/search", json=asked).json()["hits"]
    assert (square["id"], path_as_words["distance"] > 0.7) == ("1.png", True)


def test_a_picture_model_without_words_says_which_has_them(store, photos):
    store.ingest(photos)
    with pytest.raises(hashdb.InputError, match=r"dinov2-small reads no words.*SigLIP"):
        store.search("image", "a red circle")


def test_siglip_pads_every_text_in_full(store, path):
    report = store.ingest({"text": [*TEXTS, "word " * 70]}, encoder={"text": SIGLIP})
    store.add({"text": TEXTS[0]})
    tokens = transformers.AutoTokenizer.from_pretrained(SIGLIP)(TEXTS[:1], padding="max_length", return_tensors="pt")
    with torch.inference_mode():
        expected = unit(transformers.AutoModel.from_pretrained(SIGLIP).text_model(**tokens).pooler_output.numpy())
    np.testing.assert_allclose(stored(path)[[0, 3]], np.vstack([expected] * 2), atol=1e-5)
    assert any(f"token limit of {SIGLIP}: 1." in note for note in report.notes)


def test_prefixes_go_before_documents_and_queries(cli, store, path, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([{"text": text} for text in TEXTS]))
    prefixes = "--query-prefix", "text=find: ", "--document-prefix", "text=item: "
    cli("ingest", "rows.json", "--encoder", f"text={E5}", *prefixes)
    model = SentenceTransformer(str(folder_of(E5)))
    documents, query = model.encode([f"item: {text}" for text in TEXTS]), model.encode("find: cap")
    np.testing.assert_allclose(stored(path), documents, atol=1e-5)
    distances = store.search("text", "cap", rank="cosine", exact=True)["distance"]
    np.testing.assert_allclose(distances, sorted(1 - documents @ query), atol=1e-5)


def test_e5_gets_its_prompts_unasked_except_in_a_released_store(store, path):
    model = SentenceTransformer(str(folder_of(E5)))
    assert not is_noted(store.ingest({"text": ["hat"]}, encoder={"text": E5}), 2)
    [distance] = store.search("text", "cap", rank="cosine", exact=True)["distance"].to_pylist()
    assert distance == pytest.approx(1 - model.encode("query: cap") @ model.encode("passage: hat"), abs=1e-5)
    as_released(path, 2)
    assert is_noted(hashdb.connect(path).ingest({"text": ["hat"]}), 2)
    np.testing.assert_allclose(stored(path), model.encode(["passage: hat", "hat"]), atol=1e-5)


def test_a_models_own_prompts_are_used_except_in_a_released_store(store, path, tmp_path):
    folder = shutil.copytree(folder_of(MINILM), tmp_path / "model")
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {"query": "find: ", "passage": "item: "}}')
    model = SentenceTransformer(str(folder_of(MINILM)))
    assert not is_noted(store.ingest({"text": TEXTS[:1]}, encoder={"text": folder}))
    [distance] = store.search("text", "hat", rank="cosine", exact=True)["distance"].to_pylist()
    assert distance == pytest.approx(1 - model.encode("find: hat") @ model.encode("item: hat"), abs=1e-5)
    [export] = store.export(tmp_path / "export")
    as_released(path)
    assert is_noted(hashdb.connect(path).ingest({"text": TEXTS[:1]}))
    np.testing.assert_allclose(stored(path), model.encode(["item: hat", "hat"]), atol=1e-5)
    with pytest.raises(hashdb.InputError, match=r"in the way of hashdb 0\.1, so it cannot take"):
        hashdb.connect(path).ingest(export, on_conflict="replace")


def test_a_released_store_whose_model_no_fix_touches_has_no_note_and_takes_a_new_export(store, path, tmp_path):
    store.ingest({"text": TEXTS})
    [export] = store.export(tmp_path / "export")
    as_released(path)
    assert not is_noted(hashdb.connect(path).ingest({"text": TEXTS}))
    np.testing.assert_array_equal(stored(path)[:2], stored(path)[2:])
    assert hashdb.connect(path).ingest(export, on_conflict="replace").unchanged == 2


def test_a_model_is_attached_by_name_or_given_as_an_object(path, tmp_path):
    model, long = SentenceTransformer(str(folder_of(MINILM))), ["word " * 254, "word " * 255, "word " * 999]
    hashdb.connect(path).ingest(ready := {"id": [0, 1], "text": model.encode(TEXTS)})
    hashdb.connect(path).ingest(ready, on_conflict="skip", encoder={"text": MINILM})
    assert hashdb.connect(path).search("text", "boots", k=1, rank="cosine")["id"].to_pylist() == [1]
    with pytest.raises(hashdb.InputError, match=r"384 values, but those of the modality 'image' have 8"):
        hashdb.connect(":memory:").ingest({"image": np.eye(8)}, encoder={"image": DEFAULT_ENCODERS["pictures"]})
    for store in (hashdb.connect(path), hashdb.connect(tmp_path / "own.duckdb", encoder={"text": model})):
        assert any("token limit" in note and ": 2." in note for note in store.ingest({"text": long}).notes)
    np.testing.assert_allclose(stored(tmp_path / "own.duckdb"), stored(path)[2:], atol=1e-5)


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "image_size": 64}
STAGES = {"depths": [1] * 4, "hidden_sizes": [8, 8, 8, 16]}
#: Each one's settings, and its right summary of what it puts out.
NETWORKS = {
    "segformer": (STAGES | {"num_attention_heads": [1] * 4}, lambda states: states.mean((2, 3))),
    "poolformer": (STAGES, lambda states: states.mean((2, 3))),
    "ijepa": (SMALL, lambda states: states.mean(1)),
    "vit_mae": (SMALL, lambda states: states[:, 0]),
    "vit": (SMALL, lambda states: states[:, 0]),
}


def untrained(kind, folder, **settings):
    torch.manual_seed(0)
    network = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    network.save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": 64, "do_normalize": False, "resample": 0}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return network


@pytest.mark.parametrize("kind", NETWORKS)
def test_each_kind_of_network_is_pooled_rightly_and_a_released_store_keeps_token_0(kind, store, photos, path, tmp_path):
    settings, summary = NETWORKS[kind]
    network = untrained(kind, tmp_path / kind, **settings)
    network.config.mask_ratio = 0.0
    pixels = np.float32(Image.open(photos / "0.png").resize((64, 64), 0)).transpose(2, 0, 1)[None] / 255
    with torch.inference_mode():
        states = network(pixel_values=torch.tensor(pixels)).last_hidden_state.numpy()
    store.ingest(photos, encoder={"image": tmp_path / kind})
    np.testing.assert_allclose(stored(path)[0], unit(summary(states))[0], atol=1e-5)

    token_0 = unit(states[:, 0].reshape(1, -1))
    hashdb.connect(old := tmp_path / "old.duckdb").ingest({"id": ["first"], "image": token_0})
    with duckdb.connect(old) as connection:
        made_by = store.info()["modalities"]["image"]
        query = "UPDATE hashdb_modalities SET content = 'pictures', encoder = ?, revision = ?, recipe = 1"
        connection.execute(query, [made_by["encoder"], made_by["revision"]])
    assert is_noted(hashdb.connect(old).ingest(photos)) == (kind != "vit")
    assert np.allclose(stored(old)[0], token_0, atol=1e-5) == (kind != "vit_mae")


def loaded(content, folder, recipe=RECIPE):
    return embeddings.load(Encoder(content, str(folder), "", recipe))


def two_towers(kind, folder, **vision):
    """With a tokenizer that tells capitals from small letters."""
    network = untrained(kind, folder, vision_config=SMALL | vision, text_config=SMALL | {"vocab_size": 8})
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "Red", "a"]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False, model_input_names=["input_ids"]).save_pretrained(folder)
    return network


def test_siglip_reads_words_in_lower_case_unless_a_released_store_has_them_otherwise(tmp_path):
    two_towers("siglip", tmp_path)
    for content, recipe, lowers in ("pictures", 1, True), ("pictures", 2, True), ("text", 2, False), ("text", 3, True):
        capital, small, other = (model := loaded(content, tmp_path, recipe)).encode_queries(["Red", "red", "a"])
        assert (np.allclose(capital, small), np.allclose(small, other), not model.flaw) == (lowers, False, lowers)


def test_a_naflex_model_is_told_each_pictures_shape(tmp_path):
    network = two_towers("siglip2", tmp_path, num_patches=16)
    (processor := transformers.Siglip2ImageProcessorPil(max_num_patches=16)).save_pretrained(tmp_path)
    random = np.random.default_rng(0)
    pictures = [Image.fromarray(random.integers(0, 256, (height, 60, 3), np.uint8)) for height in (20, 60, 150)]
    with torch.inference_mode():
        expected = network.get_image_features(**processor(pictures, return_tensors="pt")).pooler_output.numpy()
    np.testing.assert_allclose(loaded("pictures", tmp_path).encode_queries(pictures), unit(expected), atol=1e-5)


def test_pictures_that_a_processor_leaves_in_different_sizes_are_encoded_together(tmp_path):
    untrained("poolformer", tmp_path, **STAGES)
    transformers.BitImageProcessorPil(size={"shortest_edge": 32}, do_center_crop=False).save_pretrained(tmp_path)
    pictures, model = [Image.new("RGB", (40, 80), "red"), Image.new("RGB", (80, 40))], loaded("pictures", tmp_path)
    alone = [model.encode_queries([picture])[0] for picture in pictures]
    np.testing.assert_allclose(model.encode_queries(pictures), alone, atol=1e-5)


def test_a_checkpoint_of_another_class_is_refused(store, photos, tmp_path):
    config = transformers.BlipConfig(vision_config=SMALL, text_config=SMALL | {"vocab_size": 8})
    untrained("vit", folder := tmp_path / "blip", **SMALL)
    transformers.BlipForImageTextRetrieval(config).save_pretrained(folder)
    with pytest.raises(hashdb.InputError, match=r"lacks \d+ of its network's weights.*random"):
        store.ingest(photos, encoder={"image": folder})


def minilm_with(folder, changed):
    shutil.copytree(folder_of(MINILM), folder)
    weights = changed(safetensors.torch.load_file(folder_of(MINILM) / "model.safetensors"))
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_text_model_may_lack_only_weights_that_its_vectors_do_not_use(tmp_path):
    def without(part):
        kept = minilm_with(tmp_path / part, lambda weights: {k: v for k, v in weights.items() if part not in k})
        return loaded("text", kept)

    np.testing.assert_array_equal(without("pooler").encode(TEXTS), loaded("text", MINILM).encode(TEXTS))
    with pytest.raises(hashdb.InputError, match=r"such as \S*layer\.5\.output"):
        without("layer.5.output").encode_queries(TEXTS)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="an accelerator is quick at 16 bits")
def test_a_model_that_was_saved_in_16_bits_is_run_in_32(tmp_path):
    SentenceTransformer(str(folder_of(MINILM))).half().save(str(tmp_path))
    expected = SentenceTransformer(str(tmp_path)).float().encode(TEXTS)
    np.testing.assert_allclose(loaded("text", tmp_path).encode(TEXTS), expected, atol=1e-6)


def test_a_network_with_no_summary_is_refused(store, photos, tmp_path):
    backbone = transformers.ResNetConfig(**STAGES, embedding_size=8, out_features=["stage4"])
    untrained("detr", tmp_path / "detr", backbone_config=backbone, d_model=32, encoder_layers=1, decoder_layers=1)
    with pytest.raises(hashdb.InputError, match="DetrModel gives no summary of a picture"):
        store.ingest(photos, encoder={"image": tmp_path / "detr"})


@pytest.mark.parametrize(
    ("package", "encoder"), [("timm", "image=timm/resnet18.a1_in1k"), ("sentencepiece", f"text={SIGLIP}")]
)
def test_a_package_that_a_model_needs_is_named(package, encoder, photos, path):
    (rows := photos / "rows.json").write_text('[{"text": "hat", "image": "0.png"}]')
    script = f"import sys; sys.modules[{package!r}] = None; from hashdb.cli import main; main()"
    column = "{0}={0}".format(encoder.partition("=")[0])
    options = ["--encoder", encoder, "--modality", column, "--db", path]
    result = subprocess.run([sys.executable, "-c", script, "ingest", rows, *options], capture_output=True, text=True)
    assert result.stderr.endswith(f"Run: pip install {package}\n")
