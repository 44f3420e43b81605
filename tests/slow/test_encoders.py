"""The real models, on pictures drawn here."""

import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageDraw
from samples import bare, chunk, contents, saved

import hashdb
from hashdb import embeddings
from hashdb.embeddings import pictures, pretrained
from hashdb.schema import DEFAULT_ENCODERS, RECIPE, Encoder


def drawn(shape, number=0, mode="RGB", background="white"):
    picture = Image.new(mode, (96, 64), background)
    box, colour = (8 + 4 * number, 6, 50 + 3 * number, 46), ("red", "navy", "green", "black")[number % 4]
    getattr(ImageDraw.Draw(picture), "ellipse" if shape == "disc" else "rectangle")(box, fill=colour)
    return picture


def encoded(picture, form="PNG", **options):
    picture.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


@pytest.fixture
def photos(tmp_path):
    for shape in ("disc", "box"):
        (tmp_path / "photos" / shape).mkdir(parents=True)
        for number, suffix in enumerate(("png", "JPG", "webp")):
            drawn(shape, number).save(tmp_path / "photos" / shape / f"{number}.{suffix}")
    (tmp_path / "photos" / ".DS_Store").write_bytes(b"\0")
    (tmp_path / "photos" / "disc" / "._0.png").write_bytes(b"\0")
    return tmp_path / "photos"


def test_a_folder_is_ingested_and_searched_by_picture_from_the_command_line(cli, photos, path):
    assert "not pictures: 2," in cli("ingest", "photos").stderr
    [first] = cli.rows("query", "--image", "photos/box/1.JPG", "-k", 1)
    assert (first["id"], first["labels"]) == ("box/1.JPG", ["box"])
    with hashdb.connect(path) as store:
        hits = store.search("image", [drawn("disc", 3), encoded(drawn("box", 3))], k=1, columns="labels")
        assert hits["labels"].to_pylist() == [["disc"], ["box"]]
        thumbnail, nothing = store.thumbnails(["box/0.png", "absent"])
        assert (Image.open(io.BytesIO(thumbnail)).size, nothing) == ((96, 64), None)
        assert len(store.info()["modalities"]["image"]["revision"]) == 40
        store.delete("box/0.png")
    assert bare(path, "SELECT count(*) FROM hashdb_thumbnails") == [(5,)]


def test_ingesting_a_folder_again_encodes_only_the_new_files(store, photos, monkeypatch):
    store.ingest(photos)
    drawn("disc", 3).save(photos / "disc" / "new.png")
    opened, upright = [], pictures.upright
    monkeypatch.setattr(pictures, "upright", lambda given: opened.append(given) or upright(given))
    report = store.ingest(photos, on_conflict="skip")
    assert (report.rows, report.skipped, opened) == (1, 6, [photos / "disc" / "new.png"])


def test_a_corrupt_picture_is_named_and_stops_the_round_unless_skipped(store, path, photos):
    store.ingest(photos)
    before = contents(path)
    (photos / "box" / "0.png").write_bytes(encoded(drawn("box"))[:90])
    with pytest.raises(hashdb.InputError, match=r"box/0\.png.*skip_unreadable=True"):
        store.ingest(photos, on_conflict="replace")
    assert contents(path) == before
    report = store.ingest(photos, on_conflict="replace", skip_unreadable=True)
    assert (report.replaced, report.unchanged, report.skipped) == (0, 5, 1)
    assert any("box/0.png" in note for note in report.notes)
    assert contents(path) == before


def test_an_oversized_picture_is_refused_unread():
    with pytest.raises(hashdb.InputError, match="more than 120,000,000 pixels"):
        pictures.upright(b"P5 12000 12000 255 ")


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(drawn("disc", 3).transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=98)


@pytest.mark.parametrize(
    "make",
    [
        rotated,
        lambda: encoded(drawn("disc", 3, "RGBA", (0, 0, 0, 0))),
        lambda: encoded(drawn("disc", 3, "RGBA", (0, 0, 0, 0)), "GIF"),
        lambda: encoded(drawn("disc", 3, "L")),
        lambda: encoded(Image.fromarray(np.asarray(drawn("disc", 3, "L")).clip(2, 255).astype(np.uint16) * 257)),
        lambda: encoded(drawn("disc", 3).convert("CMYK"), "JPEG", quality=98),
    ],
    ids=["exif", "alpha", "palette", "grey", "16-bit", "cmyk"],
)
def test_a_picture_is_read_as_a_person_sees_it(make):
    assert np.abs(np.asarray(pictures.upright(make()), int) - np.asarray(drawn("disc", 3))).mean() < 1.5


def test_bytes_paths_and_structs_give_the_same_vectors(tmp_path, photos):
    names = ["disc/0.png", "box/0.png"]
    data = [(photos / name).read_bytes() for name in names]
    forms = [
        data,
        [f"photos/{name}" for name in names],
        [{"bytes": data[0], "path": "x"}, {"bytes": None, "path": "photos/box/0.png"}],
    ]
    found = []
    for number, form in enumerate(forms):
        hashdb.connect(tmp_path / f"{number}.duckdb").ingest(saved(pa.table({"image": form}), tmp_path / "c.parquet"))
        found.append(contents(tmp_path / f"{number}.duckdb")["features"])
    assert found[0] == found[1] == found[2]
    assert len(found[0][0][2]) == 384


def test_words_find_pictures_and_an_export_keeps_the_encoders(path, tmp_path):
    words = {"disc": "a round circle", "box": "a square with four corners"}
    rows = [
        {"label": shape, "image": encoded(drawn(shape, n)), "text": words[shape] if n else " "}
        for shape in words
        for n in range(4)
    ]
    hashdb.connect(path).ingest(pa.Table.from_pylist(rows))
    hashdb.connect(path).rebuild(tmp_path / "new.duckdb")
    for file in (path, tmp_path / "new.duckdb"):
        with hashdb.connect(file) as store:
            hits = store.search("text", "circle", k=4, columns=["labels", "text"])
            assert hits["labels"].to_pylist() == [["disc"]] * 4
            assert sorted(hits["text"].to_pylist()) == [" ", *["a round circle"] * 3]
            assert store.thumbnails(0) != [None]


def test_beside_a_vector_text_is_metadata_unless_it_is_named(store):
    store.ingest(chunk(text=["words"] * 40))
    assert list(store.info()["modalities"]) == ["image"]
    store.ingest(chunk(100, title=["words"] * 40), modality={"caption": "title"})
    assert store.ingest(chunk(200, title=["our logo.png"] * 40)).roles["title"] == "modality caption, encoded"


@pytest.fixture
def local_model(tmp_path):
    _, folder = pretrained.locate(Encoder("text", DEFAULT_ENCODERS["text"], ""))
    return shutil.copytree(folder, tmp_path / "model")


def test_a_modality_refuses_a_second_encoder_or_a_changed_one(store, local_model):
    store.ingest({"text": ["red shoes", "green hat"]}, encoder={"text": str(local_model)})
    with pytest.raises(hashdb.InputError, match=r"holds text encoded by .*model at revision .*cannot take"):
        store.ingest({"text": ["blue coat"]}, encoder={"text": DEFAULT_ENCODERS["text"]})
    with (local_model / "vocab.txt").open("a") as vocabulary:
        vocabulary.write("extra\n")
    pretrained._located.cache_clear()
    with pytest.raises(hashdb.InputError, match="has changed from revision"):
        store.search("text", "shoes")


def test_a_folder_that_was_saved_to_again_is_a_new_model_in_the_same_process(store, local_model):
    store.ingest({"text": ["red shoes", "green hat"]}, encoder={"text": str(local_model)})
    before = store.sql(query := "SELECT vector FROM hashdb_features ORDER BY id")[0].to_pylist()
    pooling = local_model / "1_Pooling" / "config.json"
    pooling.write_text(json.dumps({"word_embedding_dimension": 384, "pooling_mode": "cls"}))
    store.reembed("text", str(local_model))
    assert not np.allclose(store.sql(query)[0].to_pylist(), before, atol=1e-3)


def test_code_that_a_model_brings_is_never_run(store, local_model, tmp_path):
    (local_model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (local_model / "modules.json").write_text(json.dumps([{"idx": 0, "name": "0", "path": "", "type": "own.Model"}]))
    with pytest.raises(hashdb.InputError, match="never runs"):
        store.ingest({"text": ["red shoes"]}, encoder={"text": str(local_model)})
    assert not (tmp_path / "ran").exists()


def test_a_model_of_the_wrong_kind_is_named(store, photos):
    with pytest.raises(hashdb.InputError, match=r"Cannot load .*MiniLM.* as a model for pictures"):
        store.ingest(photos, encoder={"image": DEFAULT_ENCODERS["text"]})


def test_batching_does_not_change_a_vector(monkeypatch):
    model = embeddings.load(Encoder("text", DEFAULT_ENCODERS["text"], "", RECIPE))
    texts = ["hat", "a much longer sentence about shoes", "coat"]
    together = model.encode(texts)
    monkeypatch.setattr("hashdb.embeddings.model.BATCH", 1)
    np.testing.assert_allclose(model.encode(texts), together, atol=1e-5)


def test_without_the_extra_the_error_gives_the_install_command(photos, path):
    script = "import sys; sys.modules['torch'] = None; from hashdb.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "ingest", photos, "--db", path], capture_output=True, text=True
    )
    assert result.stderr.endswith('pip install ".[encoders]"\n')
