"""Folders, label files and class lists as people keep them."""

import csv
import io
import shutil
import unicodedata
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sircplus.bundle.reading import read_manifest
from sircplus.errors import UsageError
from sircplus_calibration.data.class_list import read_class_list
from sircplus_calibration.data.classes import Classes, choose_classes
from sircplus_calibration.data.datasets import Dataset, read_dataset, read_named_sets
from sircplus_calibration.data.text import read_text
from sircplus_calibration.sources.source import imagenet_entries

PNG = b"\x89PNG\r\n\x1a\n"


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"BMW notes" if name.endswith(".txt") else PNG)
    return folder


def table(rows, delimiter=",", newline="\n", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline, **options).writerows(rows)
    return text.getvalue()


HEADER = ["path", "label"]
LABEL_FILES = {
    "no header": lambda rows: table(rows).encode(),
    "byte-order mark": lambda rows: table(rows).encode("utf-8-sig"),
    "excel": lambda rows: table([HEADER, *rows], ";", "\r\n").encode("cp1252"),
    "unicode text": lambda rows: table([HEADER, *rows], "\t", "\r\n").encode("utf-16"),
    "old mac": lambda rows: table([HEADER, *rows], newline="\r").encode(),
    "title": lambda rows: table([["Labels, May 2026", ""], ["", ""], HEADER, *rows]).encode(),
    "separator line": lambda rows: ("sep=;\n" + table([HEADER, *rows], ";")).encode(),
    "blank rows": lambda rows: table([r for row in rows for r in (row, [], ["", ""])]).encode(),
    "backslashes": lambda rows: table([[p.replace("/", "\\"), c] for p, c in rows]).encode(),
    "spaces": lambda rows: table(
        [[f" {p} ", f" {c}"] for p, c in rows], quoting=csv.QUOTE_ALL
    ).encode(),
    "label first": lambda rows: table([row[::-1] for row in reversed(rows)]).encode(),
    "pandas": lambda rows: table(
        [["", "file", "Class"], *([i, *r] for i, r in enumerate(rows))]
    ).encode(),
}


def test_a_messy_folder(tmp_path):
    decomposed = unicodedata.normalize("NFD", "crème brûlée")
    images = ["cat/A.JPG", "cat/2024/may/b c.png", "cat/no-suffix", f"{decomposed}/c.HEIC"]
    junk = [
        ".DS_Store",
        "cat/._A.JPG",
        "__MACOSX/cat/x.jpg",
        "cat/notes.txt",
        ".ipynb_checkpoints/x.png",
    ]
    folder = make(tmp_path / "val", *images, *junk)
    (folder / "empty").mkdir()
    (folder / "dog").symlink_to(make(tmp_path / "elsewhere", "d.png"))
    (folder / "cat/loop").symlink_to(folder)
    dataset = read_dataset(folder)
    assert {str(path.relative_to(folder)) for path in dataset.paths} == {*images, "dog/d.png"}
    assert dataset.labels == ["cat", "cat", "cat", "crème brûlée", "dog"]
    assert dataset.class_names == ["cat", "crème brûlée", "dog", "empty"]


def test_an_archive_unpacked_into_its_own_folder(tmp_path):
    assert read_dataset(make(tmp_path, "val/a/1.png", "val/b/2.png")).labels == ["a", "b"]


def test_each_subfolder_is_a_named_set(tmp_path):
    sets = read_named_sets(make(tmp_path / "junk", "blur/1.png", "blur/2.png", "3.png"))
    assert {name: len(paths) for name, paths in sets.items()} == {"blur": 2, "junk": 1}


@pytest.mark.parametrize("form", LABEL_FILES)
def test_label_files_as_spreadsheets_save_them(form, tmp_path):
    rows = [["a/1.png", "tench, Tinca tinca"], ["a/é 2.png", "crème"], ["b/3;x.png", "NA"]]
    make(tmp_path, *(unicodedata.normalize("NFD", path) for path, _ in rows))
    (tmp_path / "labels.csv").write_bytes(LABEL_FILES[form](rows))
    dataset = read_dataset(tmp_path / "labels.csv")
    assert dataset.labels == [label for _, label in rows]
    assert all(path.is_file() for path in dataset.paths)


def test_every_label_file_gives_the_bundle_of_the_clean_folder(calibrate_digits, digits, tmp_path):
    paths = sorted((digits / "val").glob("*/*"))[::6]
    rows = [[f"val/{path.parent.name}/{path.name}", path.parent.name] for path in paths]
    for path, (name, _) in zip(paths, rows, strict=True):
        shutil.copy(path, make(tmp_path, name) / name)
    options = {"train": None, "recipe": "paper"}
    clean = read_manifest(calibrate_digits(val=tmp_path / "val", **options)).id
    for form, save in LABEL_FILES.items():
        (tmp_path / "labels.csv").write_bytes(save(rows))
        assert (
            read_manifest(calibrate_digits(val=tmp_path / "labels.csv", **options)).id == clean
        ), form


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1.png,cat\n2.png,\n", "line 2: 2.png has no label"),
        ("1.png,cat\n1.png,dog\n", "both 'cat' and 'dog'"),
        ("1.png,cat,7\n2.png,dog,8\n", "Head the one with the labels"),
        ("path,label\n1.png,tench, Tinca tinca\n", "quotes"),
        ("images/1.png,cat\n", "starts from"),
        ("", "No row"),
    ],
)
def test_an_ambiguous_label_file_names_the_cause(text, cause, tmp_path):
    (make(tmp_path, "1.png", "2.png") / "labels.csv").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_dataset(tmp_path / "labels.csv")


PIECES = st.sampled_from(
    [b"1.png", b"cat", b",", b";", b"\t", b'"', b"\n", b"\r", b" ", b"label", b"0"]
)


@given(st.lists(PIECES | st.binary(max_size=3), max_size=14).map(b"".join))
def test_any_bytes_give_a_result_or_a_message(tmp_path_factory, content):
    path = make(tmp_path_factory.getbasetemp() / "fuzz", "1.png") / "labels.csv"
    path.write_bytes(content)
    with suppress(UsageError):
        dataset = read_dataset(path)
        assert dataset.labels is None or len(dataset.labels) == len(dataset.paths)
    with suppress(UsageError):
        assert len(read_class_list(path, 2, lambda name: name == "cat")) == 2


@given(st.text(st.characters(categories=["L", "N", "P", "Zs"]), min_size=1))
def test_utf8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.txt"
    path.write_bytes(text.encode())
    assert read_text(path) == text


@pytest.mark.parametrize(
    "content",
    [
        "pear\ncrème, brûlée\napple".encode(),
        '\ufeffclass\r\npear\r\n\r\n"crème, brûlée"\r\napple\r\n'.encode(),
        "Fruit shop;;\n;;\npear;;\ncrème, brûlée;;\napple;;\n".encode("cp1252"),
        "index;name\n2;apple\n0;pear\n1;crème, brûlée\n".encode("utf-16"),
        'pear,1\n"crème, brûlée",2\napple,3\n'.encode(),
        "0 pear\n1 crème, brûlée\n2 apple\n".encode(),
        '0.0,pear\n1.0,"crème, brûlée"\n2.0,apple\nTotal,\n'.encode(),
        "Fruit;2026\nid;seen;Name\n0;7;pear\n1;7;crème, brûlée\n2;9;apple\n".encode(),
        "# Our fruit\npear\ncrème, brûlée\napple\n".encode(),
        "note;name\nripe;pear\nsweet;crème, brûlée\nraw;apple\n".encode(),
        '{"0": ["pear"], "1": ["crème,", "brûlée"], "2": ["apple"]}'.encode(),
        'pear, "crème, brûlée", apple\n'.encode(),
        '{"apple": "2", "pear": 0.0, "crème, brûlée": 1}'.encode(),
        '{"id2label": {"2": "apple", "0": "pear", "1": "crème, brûlée"}}'.encode(),
        '{"classes": ["pear", "crème, brûlée", "apple"]}'.encode(),
        '["pear", "crème, brûlée", "apple"]'.encode(),
        '{"apple": 2, "pear": 0, "crème, brûlée": 1}'.encode(),
    ],
)
def test_class_lists(content, tmp_path):
    names = ["pear", "crème, brûlée", "apple"]
    path = tmp_path / ("classes.json" if content[:1] in b"[{" else "classes.csv")
    path.write_bytes(content)
    assert list(read_class_list(path, 3, names.__contains__).values()) == names


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("index,name\n0,pear\n1,fig\n", "lists 2 classes"),
        ("class\npear\nfig\n", "lists 2 classes"),
        ("0,pear\n1,fig\n3,apple\n", "none missing"),
        ("0,pear,ripe\n1,fig,ripe\n2,apple,raw\n", "Head the one with the names"),
        ('{"pear": 0, "fig": 1, "apple": 3}', "none missing"),
        ("pear,0\nfig,1\napple,3\n", "none missing"),
        ("0,other\n1,pear\n2,fig\n3,apple\n", "lists 4 classes"),
        ("id,name,seen\n0,,5\n1,,6\n2,,7\n", "no name"),
        ("```\npear\nfig\napple\n```\n", "lists 5 classes"),
        ('[{"name": "pear"}, {"name": "fig"}, {"name": "apple"}]', "must list the names"),
        ('{"train": {"classes": ["pear", "fig", "apple"]}}', "at the top level"),
    ],
)
def test_a_class_list_that_would_be_misread_names_the_cause(text, cause, tmp_path):
    path = tmp_path / ("classes.json" if text[0] in "[{" else "classes.csv")
    path.write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_class_list(path, 3, {"pear", "fig"}.__contains__)


def test_class_to_idx_whose_names_are_numbers(tmp_path):
    (tmp_path / "classes.json").write_text('{"1": 2, "2": 0, "3": 1}')
    assert read_class_list(tmp_path / "classes.json", 3, bool) == {0: "2", 1: "3", 2: "1"}


def test_a_class_too_many_is_not_taken_for_a_heading(tmp_path):
    (tmp_path / "classes.txt").write_text("pear\nfig\napple\n")
    with pytest.raises(UsageError, match="lists 3 classes, but the model has 2"):
        read_class_list(tmp_path / "classes.txt", 2, {"apple"}.__contains__)


def test_imagenet_labels_by_id_name_synonym_or_index():
    classes = Classes.from_entries(imagenet_entries(1000))
    labels = ["n01443537", "n01443537-goldfish", "Great_White_Shark", "Tinca tinca", "971", "971.0"]
    assert [classes.index(label, Path()) for label in labels] == [1, 1, 2, 0, 971, 971]
    with pytest.raises(UsageError, match="several outputs"):
        classes.index("maillot", Path())
    with pytest.raises(UsageError, match=r"'goldfsh' .* nearest is 'goldfish'"):
        classes.index("goldfsh", Path())


def test_training_folders_give_the_order_where_validation_lacks_a_class():
    train, val = (Dataset(Path(), [], list(names), list(names)) for names in ("abc", "ac"))
    assert choose_classes(3, None, None, [train, val]).indices(val).tolist() == [0, 2]
    with pytest.raises(UsageError, match="--classes"):
        choose_classes(3, None, None, [val])
