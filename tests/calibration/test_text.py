"""Text that is easy to misread: encodings, quotes, numbered names and columns that name sets."""

import os

import pytest

from sircplus.errors import UsageError
from sircplus_calibration.data.class_list import read_class_list
from sircplus_calibration.data.classes import choose_classes
from sircplus_calibration.data.datasets import read_dataset
from sircplus_calibration.data.text import read_text


@pytest.fixture
def names(tmp_path):
    def read(text, count=3, labels=(), file="names.txt"):
        (tmp_path / file).write_text(text, "utf-8")
        return list(read_class_list(tmp_path / file, count, set(labels).__contains__).values())

    return read


@pytest.fixture
def listed(tmp_path):
    """Reads a CSV of `0.png`, `1.png`, … with one more column, and gives the images' numbers."""

    def read(heading, cells, wanted="val"):
        rows = [f"{number}.png,cat,{cell}" for number, cell in enumerate(cells)]
        for number in range(len(rows)):
            (tmp_path / f"{number}.png").touch()
        header = [f"path,label,{heading}"] if heading else []
        (tmp_path / "labels.csv").write_text("\n".join(header + rows) + "\n")
        dataset = read_dataset(tmp_path / "labels.csv", wanted)
        assert set(dataset.labels) == {"cat"}
        return [int(path.stem) for path in dataset.paths]

    return read


@pytest.mark.parametrize("word", ["猫", "кошка", "قط", "γάτα", "חתול", "Ø"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_one_foreign_word_among_english_ones(word, encoding, tmp_path):
    (tmp_path / "names.txt").write_text(f"tshirt\ntrouser\n{word}\n", encoding)
    assert read_text(tmp_path / "names.txt") == f"tshirt\ntrouser\n{word}\n"


@pytest.mark.parametrize(
    "lines",
    [
        ["1 star", "2 stars", "3 stars"],
        ["0 stars", "1 star", "2 stars"],
        ["1 cent", "2 euro", "3 pound"],
        ["0.5 mm", "1.5 cm", "2.5 m"],
        ['"big bolt', '12" pipe', "nut"],
        ["[unknown]", "a-b", "c: d"],
    ],
)
def test_plain_lines_are_taken_literally(names, lines):
    assert names("\n".join(lines)) == lines


def test_the_data_tells_an_index_from_a_part_of_the_name(names):
    assert names("1 cat\n2 dog", 2, labels=["dog"]) == ["cat", "dog"]
    assert names("0 cat\n1 dog", 2, labels=["1 dog"]) == ["0 cat", "1 dog"]
    with pytest.raises(UsageError, match="may be an index or part of the name"):
        names("2 dog\n1 cat", 2)


@pytest.mark.parametrize("file", ["names.txt", "names.yaml"])
@pytest.mark.parametrize(
    "text",
    [
        "- yes\n- no\n- 'a, b'\n",
        "# Ours\nnames:\n  - yes\n  - no  # rare\n  - a, b\n",
        "nc: 3\nnames: ['yes', 'no', 'a, b']\n",
        "path: data\nnames:\n  1: no\n  0: yes\n  2: a, b\n",
        "['yes', 'no', 'a, b']",
        '[\n  "yes",\n  "no",\n  "a, b"\n]\n',
        "{0: 'yes',\n 1: 'no',\n 2: 'a, b'}",
    ],
)
def test_yaml_and_python_lists(names, text, file):
    assert names(text, file=file) == ["yes", "no", "a, b"]


def test_a_python_assignment(names):
    assert names("CLASSES = (\n  'x', 'y',\n  'z',\n)\n", file="names.py") == ["x", "y", "z"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("cat\ndog\ncat", r"'cat' to the outputs \[0, 2\]"), ("['a',\n'b\n'c']", "cannot be read as")],
)
def test_a_faulty_class_list_is_refused(names, text, cause):
    with pytest.raises(UsageError, match=cause):
        names(text)


def test_repeated_names_are_refused_in_python_too():
    with pytest.raises(UsageError, match="a name of its own"):
        choose_classes(2, ["cat", "cat"], None, [])


@pytest.mark.parametrize(
    ("notes", "line"),
    [
        (["ok", '"blurry', "ok", "ok"], 3),
        (['"blurry', "ok", 'about 5"', "ok"], 2),
        (["ok", '"blurry', *["x" * 2000] * 70], 3),
    ],
)
def test_a_stray_quote_is_named_by_its_line(listed, notes, line):
    with pytest.raises(UsageError, match=f"line {line}: a cell runs on"):
        listed("note", notes)


def test_a_note_of_several_lines_is_one_cell(listed):
    assert listed("note", ['"blurry,\nand dark"', '5" wide', "ok"]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("split", ["train", "val", "test", "train"]),
        ("type", ["Training", "Validation", "Testing", "Training"]),
        ("set", ["train2017", "test2017", "", "train2017"]),
        ("whatever", ["TRAIN", "dev", "holdout", "train"]),
        ("group", ["train", "val", "excluded", "train"]),
        (None, ["train", "valid", "test", "train"]),
        ("is_valid,is_test", ["False,0", "True,0", "False,1", "False,0"]),
    ],
)
def test_training_rows_never_validate(listed, heading, cells):
    assert listed(heading, cells) == [1]
    assert listed(heading, cells, "train") == [0, 3]


def test_flags_for_either_set(listed):
    assert listed("is_valid", ["False", "TRUE", "false"]) == [1]
    assert listed("is_training_img", ["1", "0", "1"]) == [1]
    assert listed("is_training_img", ["1", "0", "1"], "train") == [0, 2]


def test_evaluation_prefers_the_test_rows(listed):
    assert listed("split", ["train", "val", "test"], "test") == [2]


def test_a_column_that_names_no_training_rows_is_passed_over(listed):
    assert listed("type", ["indoor", "outdoor"]) == listed("split", ["val", "test"]) == [0, 1]


@pytest.mark.parametrize(
    ("heading", "cells", "cause"),
    [
        ("is_valid", ["no", "no"], "only training images"),
        ("split", ["train", "train"], "only training images"),
        ("split", ["0", "1"], "'split' holds 0, 1"),
        ("type", ["train_aug", "other"], "may list training images"),
    ],
)
def test_rows_that_may_be_for_training_are_refused(listed, heading, cells, cause):
    with pytest.raises(UsageError, match=cause):
        listed(heading, cells)


def test_a_train_can_be_a_class(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.png").touch()
    (tmp_path / "labels.csv").write_text("path,type\na.png,train\nb.png,bus\n")
    assert read_dataset(tmp_path / "labels.csv", "val").labels == ["train", "bus"]


@pytest.mark.parametrize(
    "text",
    [
        "cat\t120\ndog\t30\nfox\t44\n",
        "name,description\ncat,feline\ndog,\nfox,wild\n",
        "label,name\nLABEL_0,cat\nLABEL_1,dog\nLABEL_2,fox\n",
        "class_id\ncat\ndog\nfox\n",
    ],
)
def test_a_table_without_indices_is_read_in_its_order(names, text):
    assert names(text) == ["cat", "dog", "fox"]


@pytest.mark.parametrize("first", [("LABEL_2", "LABEL_0", "LABEL_1"), (2, -1, 0)])
def test_but_not_where_it_counts_in_another(names, first):
    with pytest.raises(UsageError, match="out of order"):
        names("id,name\n{},cat\n{},dog\n{},fox\n".format(*first))


@pytest.mark.parametrize("rows", [0, 300])
@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("gbk", "轮胎 车门 玻璃"),
        ("cp932", "さくら 紅葉 カメラ"),
        ("cp1251", "царапина вмятина целый"),
        ("cp1250", "łódź samochód ciężarówka"),
        ("cp1253", "ελιά σύκο λεμόνι"),
    ],
)
def test_another_code_page_is_refused(page, words, rows, tmp_path):
    (file := tmp_path / "a.csv").write_text("1.png,cat\n" * rows + words.replace(" ", "\n"), page)
    with pytest.raises(UsageError, match=r"not in UTF-8.*Save it as UTF-8"):
        read_text(file)


@pytest.mark.parametrize(
    "words",
    ["hérisson écureuil bœuf", "Löwe Füchse Bär", "cigüeña ratón búho", "chef’s café hat", "rosé"],
)
def test_excels_western_code_page_is_read(words, tmp_path):
    (file := tmp_path / "a.csv").write_text(text := words.replace(" ", "\n"), "cp1252")
    assert read_text(file) == text


def test_a_class_folder_in_another_code_page_is_refused(tmp_path):
    for name in ("cat", os.fsdecode("кот".encode("cp1251"))):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").touch()
    with pytest.raises(UsageError, match="garbled"):
        choose_classes(2, None, None, [read_dataset(tmp_path)])


def test_a_space_that_does_not_break_is_a_space(names):
    assert names("red\xa0fox\ndog", 2) == ["red fox", "dog"]


def test_names_and_ids_that_end_in_numbers_are_no_indices(names):
    assert names("name,note\nspeed_100,a\nspeed_30,b\n# ours\n", 2) == ["speed_100", "speed_30"]
    assert names("id,name\nn03,cat\nn01,dog\n", 2) == ["cat", "dog"]
