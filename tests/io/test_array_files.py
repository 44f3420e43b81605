"""Matrices, workbooks and the field's own formats, and a second file that describes their rows."""

import datetime
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from trees import (
    FRAME,
    LABELS,
    NAMES,
    NUMBERS,
    VECTORS,
    WIDE,
    as_read,
    assert_holds,
    assert_reads,
    column,
    new_store,
    stocked,
    write,
)

import hashdb
from hashdb.io.formats import array_files
from hashdb.io.hints import TextFormat

SPARSE = np.where(VECTORS > 0, VECTORS, 0)


@pytest.fixture(autouse=True)
def in_small_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "READ_ROWS", 5)
    monkeypatch.chdir(tmp_path)
    np.save("matrix.npy", VECTORS)


def fvecs(path):
    np.c_[np.full(12, 8, "<i4"), np.float32(VECTORS).view("<i4")].tofile(path)


def ann_benchmarks(path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update(train=VECTORS, test=VECTORS[::-1], neighbors=np.ones((12, 10), int))


@pytest.mark.parametrize(
    ("name", "save", "vectors"),
    [
        ("a.npy", lambda path: np.save(path, np.asfortranarray(VECTORS, ">f8")), VECTORS),
        ("a.npy", lambda path: np.save(path, VECTORS[:, None]), VECTORS),
        ("a.fvecs", fvecs, VECTORS),
        ("a.hdf5", ann_benchmarks, VECTORS),
        ("a.npz", lambda path: scipy.sparse.save_npz(path, scipy.sparse.csr_array(SPARSE)), SPARSE),
        ("a.npz", lambda path: scipy.sparse.save_npz(path, scipy.sparse.coo_matrix(SPARSE)), SPARSE),
    ],
)
def test_a_matrix_alone_gives_unlabelled_items(tmp_path, name, save, vectors):
    save(name)
    assert_reads(tmp_path / name, None, vectors)


def test_a_matrix_joins_a_stores_only_modality():
    (store := stocked()).ingest("matrix.npy")
    assert_holds(store, LABELS + [None] * 12, np.r_[VECTORS, VECTORS], range(24))


@pytest.mark.parametrize(
    "columns",
    [
        {"image": VECTORS[:, :, None, None], "label": LABELS},
        {"image": np.asfortranarray(VECTORS), "label": NUMBERS, "classes": NAMES, "model": "demo"},
        {"image": VECTORS, "label": NUMBERS[:, None], "classes": NAMES},
    ],
)
def test_an_npz_may_have_pooled_vectors_and_the_names_of_its_classes(columns):
    np.savez_compressed("a.npz", **columns)
    (store := new_store()).ingest("a.npz")
    assert_holds(store)


def test_hdf5_gives_a_column_for_each_dataset():
    with pytest.importorskip("h5py").File("a.h5", "w") as file:
        file.update({"features/pooled": VECTORS, "label": LABELS, "id": np.arange(12), "mean": VECTORS[0]})
    store = new_store()
    assert "mean (8,)" in store.ingest("a.h5").notes[0]
    assert_holds(store)


def test_hdf5_enums_give_their_names_and_links_are_followed():
    h5py = pytest.importorskip("h5py")
    with h5py.File("other.h5", "w") as file:
        file["years"] = np.arange(12)
    with h5py.File("a.h5", "w") as file:
        file["data/x"] = VECTORS
        file["data/y"] = np.array(NUMBERS * 2, h5py.enum_dtype({"oak": 4, "ash": 0, "elm": 2}))
        file.update(image=file["data/x"], label=h5py.SoftLink("/data/y"), year=h5py.ExternalLink("other.h5", "years"))
        file["data/top"] = h5py.SoftLink("/")
    assert assert_reads(Path("a.h5")) == {"year": list(range(12))}
    with h5py.File("b.h5", "w") as file:
        (layout := h5py.VirtualLayout((12,), int))[:] = h5py.VirtualSource("other.h5", "years", (12,))
        file["image"] = VECTORS
        file.create_virtual_dataset("year", layout)
    assert assert_reads(Path("b.h5"), None) == {"year": list(range(12))}
    Path("other.h5").unlink()
    for name in ("a.h5", "b.h5"):
        with pytest.raises(hashdb.InputError, match=r"'year' is a link to .* not there"):
            as_read(Path(name))


@pytest.mark.parametrize(
    "values",
    [
        [b"ab\0c" + bytes([row]) for row in range(12)],
        [b"\xff\x01\x02"] * 10 + [b"ab\0", b"\xff\0\0"],
        [b"\xff\0\x01", b"\xfe", b"\xfd"] * 4,
        ["a\0b", "é"] * 6,
    ],
    ids=["digests", "ending in NULs", "padded", "text"],
)
def test_strings_of_a_fixed_width_are_whole(values):
    np.savez("a.npz", **(columns := {"image": VECTORS, "digest": np.array(values)}))
    assert assert_reads(Path("a.npz"), None) == assert_reads(columns, None) == {"digest": values}


@pytest.mark.parametrize(("numbers", "labels"), [(NUMBERS + 1.0, LABELS), (NUMBERS, LABELS), ([2] * 12, ["elm"] * 12)])
def test_matlabs_classes_count_from_one_unless_a_label_is_zero(numbers, labels):
    scipy.io.savemat("a.mat", {"image": VECTORS, "label": numbers, "classes": np.array(NAMES, object)})
    assert_reads(Path("a.mat"), labels)


def as_version_73(path, variables):
    """As MATLAB saves them: axes reversed, and text as 16-bit numbers behind references."""
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            if value.dtype == object:
                for row, text in enumerate(value.flat):
                    file[f"#refs#/{row}"] = np.array([[ord(letter)] for letter in text], "<u2")
                    file[f"#refs#/{row}"].attrs["MATLAB_class"] = np.bytes_("char")
                value = np.array([[file[f"#refs#/{row}"].ref] for row in range(value.size)], h5py.ref_dtype)
            file[name] = value.T
            file[name].attrs["MATLAB_class"] = np.bytes_("cell" if value.dtype == object else "double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.mark.parametrize("save", [scipy.io.savemat, as_version_73])
def test_matlab_files_take_their_roles_from_options(tmp_path, save):
    labels = NUMBERS[:, None] + 1.0
    save(tmp_path / "a.mat", {"I_tr": VECTORS, "T_tr": -VECTORS, "L_tr": labels, "I_te": VECTORS + 1})
    store = hashdb.connect(":memory:", bits=16)
    store.ingest("a.mat", modality={"image": "I_tr", "text": "T_tr"}, label_column="L_tr")
    assert list(store.info()["modalities"]) == ["image", "text"]
    assert store.get(4, columns=["labels", "text"]).to_pylist() == [
        {"id": 4, "labels": ["2"], "text": np.float32(-VECTORS[4]).tolist()}
    ]
    save(tmp_path / "b.mat", {"fea": VECTORS.T, "label": np.array(LABELS, object)[:, None]})
    (store := new_store()).ingest("b.mat")
    assert_holds(store)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("matrix_labels.npy", None),
        ("metadata.tsv", "\n".join(LABELS) + "\n"),
        ("labels.txt", "\r\n".join(LABELS)),
        ("named.csv", "label\n" + "\n".join(LABELS)),
        ("both.csv", FRAME[["id", "label"]].to_csv(index=False)),
        ("labels.json", str(LABELS).replace("'", '"')),
    ],
)
def test_a_second_file_gives_the_labels(tmp_path, name, content):
    write(tmp_path / name, content) if content else np.save(name, LABELS)
    (store := new_store()).ingest("matrix.npy", with_=name)
    assert_holds(store)


def test_lines_beside_a_matrix_keep_their_blanks_and_commas(tmp_path):
    labels = ["tench, Tinca tinca", None, "oak"] * 4
    np.savetxt("vectors.tsv", VECTORS, delimiter="\t")
    np.save("ids.npy", np.arange(100, 112))
    file = write(tmp_path / "metadata.tsv", "\n".join(label or "" for label in labels))
    (store := new_store()).ingest("vectors.tsv", with_=[file, "ids.npy", {"year": range(12)}])
    assert_holds(store, labels, ids=range(100, 112))
    assert column(store, "year") == list(range(12))


def test_rows_that_cannot_be_matched_are_refused(tmp_path):
    np.save("labels.npy", LABELS[1:])
    np.savez("a.npz", image=VECTORS, label=LABELS[1:])
    np.savez("b.npz", image=VECTORS, label=NUMBERS + 1, classes=NAMES)
    np.save("pickle.npy", np.array([{}]))
    fvecs("a.fvecs")
    write(tmp_path / "a.fvecs", (tmp_path / "a.fvecs").read_bytes()[:-3])
    for given, options, message in (
        ("matrix.npy", {"with_": "labels.npy"}, "matrix.npy has 12 rows, but labels.npy has 11"),
        ("a.npz", {}, "'image' has 12, 'label' has 11"),
        ("b.npz", {}, "class 3 has no name"),
        ("labels.npy", {}, "a matrix with a row for each item"),
        ("pickle.npy", {}, "pickle, which is never loaded"),
        ("a.fvecs", {}, "cut short"),
        (write(tmp_path / "a.mat", "not MATLAB"), {}, "cannot be read as MATLAB"),
    ):
        with pytest.raises(hashdb.InputError, match=message):
            new_store().ingest(given, **options)


def workbook(*rows):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("data")
    for row in rows:
        sheet.append(row)
    book.save("a.xlsx")
    return "a.xlsx"


def test_a_workbooks_table_is_found_and_typed():
    day = datetime.date(2024, 3, 1)
    file = workbook(["Trees"], [], [*WIDE.columns, "day", "zip"], *([*row, day, "02134"] for row in WIDE.values))
    store = new_store()
    assert "sheet 'data'" in store.ingest(file).notes[0]
    assert (column(store, "day")[0], column(store, "zip")[0]) == (day, "02134")
    store.update(workbook(["id", "label"], [0, "elm"], [1.0, "oak"], [2, None]))
    assert_holds(store, ["elm", "oak", *LABELS[2:]])


def test_a_workbooks_numbers_are_never_in_doubt_but_its_text_may_be():
    file = Path(workbook(["text", "weight", "stock"], ["a", 1.234, 5], ["b", 2, "1.200"]))
    read = as_read(file, format=TextFormat(decimal=","))
    assert (read["weight"].to_pylist(), read["stock"].to_pylist()) == ([1.234, 2], [5, 1200])
    assert as_read(file)["weight"].to_pylist() == [1.234, 2]
    with pytest.raises(hashdb.InputError, match=r"could be 1\.2 or 1200"):
        as_read(Path(workbook(["text", "stock"], ["a", "1.200"])))


def test_a_workbooks_headings_may_be_wrapped_and_hold_any_delimiter():
    read = as_read(Path(workbook(["text", "Weight\n(kg)", "a;b;c;d;e"], ["words", 2.5, 1])))
    assert read.select(["Weight\n(kg)", "a;b;c;d;e"]).to_pylist() == [{"Weight\n(kg)": 2.5, "a;b;c;d;e": 1}]


@pytest.mark.parametrize("shared", [False, True])
def test_a_workbooks_escapes_are_characters(shared):
    written = "one_x000D_\ntwo _x005F_x000D_ _xD83C__xDF33_"
    with zipfile.ZipFile(workbook(["id", "text"], [0, written])) as saved:
        parts = {name: saved.read(name).decode() for name in saved.namelist()}
    if shared:  # as Excel saves text
        sheet, types = "xl/worksheets/sheet2.xml", "[Content_Types].xml"
        inline = f'"inlineStr"><is><t>{written}</t></is>'
        assert inline in parts[sheet]
        parts[sheet] = parts[sheet].replace(inline, '"s"><v>0</v>')
        space = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
        parts["xl/sharedStrings.xml"] = f'<sst xmlns="{space}"><si><t>{written}</t></si></sst>'
        kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
        entry = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/>'
        parts[types] = parts[types].replace("</Types>", f"{entry}</Types>")
    with zipfile.ZipFile("b.xlsx", "w") as copy:
        for name, content in parts.items():
            copy.writestr(name, content)
    assert as_read(Path("b.xlsx"))["text"].to_pylist() == ["one\r\ntwo _x000D_ \N{DECIDUOUS TREE}"]


@pytest.mark.parametrize(("cell", "message"), [("#DIV/0!", "row 1 .*#DIV/0!"), ("=1+1", "cell B3 has no saved value")])
def test_a_cell_without_a_value_does_not_clear_the_stored_one(cell, message):
    with pytest.raises(hashdb.InputError, match=message):
        stocked().update(workbook(["id", "stock"], [0, 5], [1, cell]))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(hashdb.Error, match=r"needs the formats extra"):
        new_store().ingest(write(tmp_path / "a.h5", ""))
