"""Odd picture files, read as a person sees them."""

import io
import struct
import sys
import zlib

import duckdb
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps
from samples import contents

import hashdb
from hashdb.embeddings.pictures import upright

#: Brighter to the right and downwards, up to white.
GREY = np.add.outer(np.linspace(0, 55, 32), np.linspace(0, 200, 48)).round().astype(np.uint8)


def encoded(values, form="TIFF", **options):
    Image.fromarray(values).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def colour_png(values):
    """Of 16 bits a colour, which Pillow does not write."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.dstack([values] * 3))
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 48, 32, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def heic(values, **options):
    pillow_heif.from_pillow(Image.fromarray(values).convert("RGB")).save(file := io.BytesIO(), quality=95, **options)
    return file.getvalue()


def exif(*entries):
    """Each entry is a tag, a type, a count and four bytes."""
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + fields + bytes(4)


TURNED = (0x0112, 3, 1, b"\x06")
WITH_NAN = np.where(GREY == 0, np.nan, GREY / 255).astype(np.float32)
FILES = {
    "floats to 1": encoded(np.float32(GREY / 255)),
    "floats a little over 1": encoded(np.float32(GREY / 250)),
    "floats from -1": encoded(np.float32(GREY / 127.5 - 1)),
    "floats with NaN": encoded(WITH_NAN),
    "floats to 255": encoded(np.float32(GREY)),
    "8 bits in 16": encoded(np.uint16(GREY), "PNG"),
    "8 bits in 32": encoded(np.int32(GREY)),
    "12 bits in 16": encoded(np.uint16(GREY) * 16),
    "16 bits": encoded(np.uint16(GREY) * 257),
    "32 bits": encoded(np.int32(GREY) * 2**23),
    "colour, 8 bits in 16": colour_png(GREY),
    "colour, 16 bits": colour_png(np.uint16(GREY) * 257),
    "mistyped tag": encoded(np.rot90(GREY), "JPEG", quality=98, exif=exif(TURNED, (0x011A, 2, 3, b"72"))),
    "mistyped orientation": encoded(GREY, "JPEG", quality=98, exif=exif((0x0112, 2, 4, b"top"))),
    "heic": heic(GREY),
    "turned heic": heic(np.rot90(GREY), exif=exif(TURNED)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_a_person_sees_it(name):
    assert np.abs(np.asarray(upright(FILES[name]), int) - GREY[..., None]).mean() < 1.5


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_turned_as_pillow_turns_it(form, orientation):
    (tags := Image.Exif())[0x0112] = orientation
    file = encoded(GREY, form, exif=tags)
    assert upright(file).tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB").tobytes()


def corners(pictures):
    return [[picture.getpixel((47, 31))[0], 1] for picture in pictures]


def test_a_folder_takes_heic_and_skips_a_broken_one(store, path, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    (folder / "a.HEIC").write_bytes(FILES["heic"])
    (folder / "b.heic").write_bytes(FILES["heic"][:-40])
    (folder / "c.jpg").write_bytes(FILES["mistyped tag"])
    report = store.ingest(folder, encoder={"image": corners}, skip_unreadable=True)
    assert [item for item, _, vector in contents(path)["features"] if vector[0] > 250] == ["a.HEIC", "c.jpg"]
    assert any("b.heic" in note for note in report.notes)


def test_heic_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(hashdb.Error, match=r'pip install ".\[heic\]"'):
        upright(FILES["heic"])


def test_a_modality_of_the_first_recipe_goes_on_reading_deep_pictures_dark_and_says_so(path):
    deep = [FILES[name] for name in ("floats to 1", "8 bits in 16", "colour, 8 bits in 16", "16 bits", "floats to 255")]
    hashdb.connect(path).ingest({"image": deep}, encoder={"image": corners})
    with duckdb.connect(path) as connection:
        connection.execute("UPDATE hashdb_modalities SET recipe = 1")
    report = hashdb.connect(path).ingest({"image": deep}, encoder={"image": corners})
    assert [vector[0] for _, _, vector in contents(path)["features"]] == [255] * 5 + [1, 0, 0, 255, 255]
    assert any("as hashdb 0.1 did" in note and "3 of these" in note for note in report.notes)
