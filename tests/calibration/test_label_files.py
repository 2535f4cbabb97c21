"""Label files as Kaggle, Roboflow, Hugging Face and Label Studio write them."""

import json
from pathlib import Path

import pytest

from sircplus.errors import UsageError
from sircplus_calibration.data.classes import Classes, choose_classes
from sircplus_calibration.data.datasets import Dataset, pooled, read_dataset
from tests.calibration.test_data import make


@pytest.fixture
def read(tmp_path):
    """Reads a label file beside `0.png` and `1.png`, or with `files` in folders of --images."""

    def run(text, files=(), name="labels.csv"):
        make(tmp_path, *(files or ("0.png", "1.png")))
        (tmp_path / name).write_text(text)
        folders = sorted({tmp_path / Path(file).parts[0] for file in files})
        dataset = read_dataset(tmp_path / name, "val", folders)
        paths = (path.relative_to(tmp_path).as_posix() for path in dataset.paths)
        return dict(zip(paths, dataset.labels, strict=True))

    return run


def task(image, *choices):
    made = [{"result": [{"type": "choices", "value": {"choices": c}}]} for c in choices]
    return {"id": 7, "data": {"image": image}, "annotations": made}


@pytest.mark.parametrize(
    "text",
    [
        "id,breed\n0,train\n1,bus\n",
        "file,label,true_label\n0.png,bus,train\n1.png,bus,bus\n",
        "file,label,predicted,kind\n0.png,train,bus,rail\n1.png,bus,bus,road\n",
        "file,train,bus\n-,-,-\n0.png,1,0\n1.png,0,1\n",
        "| file | label |\n|---|:--|\n| 0.png | train |\n| 1.png | bus |\n",
        "label, image path\ntrain, 0.png\nbus, 1.png\n",
        ",image_id,label\n0,1,bus\n1,0,train\n",
        "filename, bus, train\n0.png, 0, 1\n1.png, 1, 0\nTotal, 1, 1\n",
        "filename,Unlabeled,train,bus,split\n0.png,0,1.0,0,val\n1.png,0,0,1.0,val\n",
        '{"file_name": "0.png", "label": "train"}\n\n{"label": ["bus"], "file_name": "1.png"}\n',
        '{"0.png": "train", "1.png": "bus"}',
        '[{"image": "/data/upload/3/0a1b2c3d-0.png", "choice": "train", "id": 1},\n'
        ' {"image": "s3://bucket/1.png", "choice": "bus", "id": 0}]',
        "annotator,choice,id,image\n1,train,1,/data/upload/1/0.png\n"
        "1,bus,0,/data/local-files/?d=my%20set/1.png\n",
        json.dumps([task("/data/upload/1/0.png", ["train"], ["train"]), task("1.png", ["bus"])]),
    ],
)
def test_each_form_gives_the_same_labels(read, text):
    assert read(text) == {"0.png": "train", "1.png": "bus"}


def test_images_in_other_folders(read):
    files = ["one/a.jpg", "two/cat/b.png", "two/dog/b.png"]
    assert read("id,label\na,0\n", files) == {"one/a.jpg": "0"}
    assert read("C:\\set\\dog\\b.png,1\na.jpg,0\n", files) == {files[0]: "0", files[2]: "1"}
    assert read("cat;old/a.jpg\n", files) == {"one/a.jpg": "cat"}
    for text, cause in [
        ("b.png,1\n", "line 1: b.png may be .*cat.* or .*dog"),
        ("train/a.jpg,0\ntest/a.jpg,0\n", "both lead to"),
    ]:
        with pytest.raises(UsageError, match=cause):
            read(text, files)


def test_an_empty_label_column_is_not_replaced_by_another(tmp_path):
    (make(tmp_path, "0.png") / "labels.csv").write_text("path,label,width\n0.png,,7\n")
    assert read_dataset(tmp_path / "labels.csv").labels is None


def test_an_id_without_a_file_stays_to_be_reported(read):
    assert read("id,kind\n5,cat\n0,dog\n") == {"0.png": "dog", "5": "cat"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image_id,label\nx.png,cat\n", "such as 'x.png'.*--images FOLDER"),
        ("0,1\n1,0\n", "Several columns"),
        ("file,a,b\n0.png,1,0\n1.png,1,1\n", "line 3: 1.png is both 'a' and 'b'"),
        ("file,a,b,Unlabeled\n0.png,1,0,0\n1.png,0,0,1\n", "line 3: 1.png has no label"),
        ("file,a,b,valid\n0.png,1,0,1\n1.png,0,1,0\n", "0.png is both 'a' and 'valid'"),
        ("file,x,y\n0.png,5,cat\n", "Head the one with the labels"),
        ("file,a,b\n0.png,0.7,0.3\n1.png,0,1\n", "one-hot"),
        ('{"file_name": "0.png", "label": 1}\n{"file_name": \n', "nor JSON Lines.*line 3"),
        (json.dumps([task("0.png", ["a"], ["b"])]), "0.png is both 'a' and 'b'"),
        ("file,label,checked\n0.png,cat,dog\n1.png,dog,dog\n", "'label' and 'checked'"),
        ("file,label,target\n0.png,0,0\n0.png,0,0\n0.png,0,0\n1.png,1,0\n", "'label' and 'target'"),
        ("file,label,correct_answer\n0.png,cat,dog\n1.png,dog,dog\n", "two columns"),
        ("file,label,gt\n0.png,0,1\n1.png,1,1\n", "'label' and 'gt'.*`true_label`"),
        ('{"source-ref": "s3://b/0.png", "job": 0, "job-metadata": {"a": 1}}', "Ground Truth"),
        ('{"imageGcsUri": "gs://b/0.png", "classificationAnnotation": {}, "d": {}}', "Vertex"),
        ("UNASSIGNED,gs://b/0.png,cat\n", "Vertex AI export.*CSV"),
        ('{"classes": ["cat"], "labels": {"0": 0}}', "FiftyOne"),
        ('<annotations>\n<image name="0.png"><tag label="cat"/></image>', "CVAT"),
        ("PAR1\0\0PAR1", "Parquet"),
        ('{"images": [], "annotations": []}', "a record for each image"),
    ],
)
def test_the_obstacle_is_named(read, text, cause):
    with pytest.raises(UsageError, match=cause):
        read(text)


def test_one_hot_columns_give_the_order_and_leave_training_rows_out(tmp_path):
    file = make(tmp_path, "0.png", "1.png") / "_classes.csv"
    file.write_text("image,MEL,NV,BCC,is_valid\n0.png,0,1,0,1\n1.png,1,0,0,0\n")
    dataset = pooled([read_dataset(file, "val")])
    assert choose_classes(3, None, None, [dataset]).indices(dataset).tolist() == [1]
    assert "_classes.csv" in read_dataset(tmp_path).lacks_labels


@pytest.mark.parametrize(
    "text",
    [
        "1,pear\n2,fig\n3,apple\n",
        "1: pear\n2: fig\n3: apple\n",
        '{"3": "apple", "1": "pear", "2": "fig"}',
    ],
)
def test_labels_count_from_one_where_their_list_does(text, tmp_path):
    (tmp_path / "classes.txt").write_text(text)

    def outputs(*labels):
        dataset = Dataset(Path(), [], list(labels))
        classes = choose_classes(3, tmp_path / "classes.txt", None, [dataset])
        assert classes.names == ("pear", "fig", "apple")
        return classes.indices(dataset).tolist()

    assert outputs("1", "2.0", "3", "fig") == [0, 1, 2, 1]
    assert outputs("0", "2") == [0, 2]


def test_labels_that_count_from_one_without_such_a_list():
    dataset = Dataset(Path(), [], [str(number) for number in range(1, 12)])
    assert choose_classes(11, None, None, [dataset]).indices(dataset).tolist() == list(range(11))
    with pytest.raises(UsageError, match="count from 1"):
        Classes.from_entries(list("abcdefghijk")).indices(dataset)


@pytest.mark.parametrize(
    "stray",
    ["Sum,,2", "Total:,,2", "Grand Total,4,2", "# by us, in May, 2026", "File,Label,Is_Valid"],
)
def test_a_row_without_an_image_does_not_hide_the_sets(read, stray):
    assert read(f"file,label,is_valid\n0.png,cat,0\n1.png,dog,1\n{stray}\n") == {"1.png": "dog"}


def test_nor_does_a_missing_files_row(read):
    assert read("id,label,is_valid\n0,cat,0\n1,dog,1\n60,cat,?\n") == {"1.png": "dog"}
    with pytest.raises(UsageError, match="may list training images"):
        read("file,label,is_valid\n0.png,cat,0\n1.png,dog,?\n")


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([task("0.png", ["a"]), task("1.png")]),
        "choice,image\na,/data/upload/1/0a1b2c3d-0.png\n,/data/upload/1/0a1b2c3d-1.png\n",
    ],
)
def test_a_task_that_was_skipped_in_label_studio_is_left_out(read, text, caplog):
    assert read(text) == {"0.png": "a"}
    assert "Leaving out 1 task(s)" in caplog.text


def test_label_studio_renames_what_is_uploaded(read):
    text = "choice,image\ncat,/data/upload/1/0a1b2c3d-my_cat_1.png\n"
    assert read(text, ["in/my cat (1).png"]) == {"in/my cat (1).png": "cat"}
    with pytest.raises(UsageError, match="may be"):
        read(text, ["in/my_cat_1.png"])


def test_a_file_address_is_a_path(tmp_path):
    image = make(tmp_path, "far away/é 1%.png") / "far away/é 1%.png"
    (tmp_path / "labels.csv").write_text(f"{image.as_uri()},cat\n")
    assert read_dataset(tmp_path / "labels.csv").paths == [image]


@pytest.mark.parametrize(
    ("label", "names", "expected"),
    [
        ("-1", ["0", "1"], []),
        ("-1", ["1", "-1"], [1]),
        ("a-", ["A", "A-"], [1]),
        ("shift_-2", ["shift 2", "none"], []),
        ("Hot-Dog", ["cat", "hot_dog"], [1]),
        ("St.-Bernard", ["st. bernard", "dog"], [0]),
        ("cat - black", ["cat_black", "dog"], [0]),
        ("doré", ["bleu", "dore\u0301"], [1]),
    ],
)
def test_a_hyphen_is_ignored_only_between_words(label, names, expected):
    assert Classes(tuple(names), {}).candidates(label) == expected


def test_a_mistyped_first_path_is_not_taken_for_the_header(read):
    assert read("path,label\n0.png.,cat\n1.png,dog\n") == {"0.png.": "cat", "1.png": "dog"}


def test_integers_never_mean_one_thing_or_another_by_chance():
    classes = Classes(("1", "2", "3"), {})

    def outputs(*labels):
        given = Dataset(Path("id"), [], list(map(str, labels)), integers=True)
        return classes.indices(classes.named(given)).tolist()

    assert outputs(0, 2) == outputs(1, 3) == [0, 2]
    with pytest.raises(UsageError, match="Give the names as strings"):
        outputs(1, 2)
