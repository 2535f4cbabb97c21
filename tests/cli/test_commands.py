import csv
import inspect
import io
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import typer.main

from sircplus import SelectiveClassifier
from sircplus.bundle.reading import read_manifest
from sircplus_calibration import calibrate
from sircplus_cli.main import app
from tests.support.processes import COMMAND, sircplus
from tests.support.reviews import RELEASED

COMMANDS = typer.main.get_command(app).commands


def rows(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example(name):
    assert f"Example: sircplus {name}" in sircplus(name, "--help").stdout


def test_help_imports_nothing_heavy():
    program = (
        "import sys, sircplus_cli.main; print(*{'numpy', 'pydantic', 'torch'} & set(sys.modules))"
    )
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True).stdout.strip() == b""
    )


def test_calibrate_offers_every_option():
    offered = {parameter.name for parameter in COMMANDS["calibrate"].params}
    assert offered == inspect.signature(calibrate).parameters.keys() - {"progress"}


def test_predict_fails_if_standard_output_is_closed(bundle, digits):
    command = ["sh", "-c", '"$@" >&-', "sh", *COMMAND, "predict", bundle, digits / "samples"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "Standard output is closed" in result.stderr) == (2, True)


def test_calibrate_then_inspect(digit_onnx, digits, bundle, tmp_path):
    data = ["--train", digits / "train", "--val", digits / "val", "--out", tmp_path / "out"]
    preprocessing = ["--mean", "255", "--std", "510/2", "--resize", "squash"]
    result = sircplus("calibrate", "--model", digit_onnx, *data, *preprocessing)
    manifest = read_manifest(bundle)
    expected = manifest.operating_points["fp32"].expected
    for figure, value in {
        "Accuracy": expected.accuracy.value,
        "Expected rejection rate": expected.rejection_rate.value,
        "Error rate before rejection": 1 - expected.accuracy.value,
        "Error rate after rejection": expected.accepted_error.value,
    }.items():
        assert re.search(rf"{figure} +{value:.1%}", result.stdout)
    assert "validation (600 images)" in result.stderr
    assert result.stdout.startswith(sircplus("inspect", tmp_path / "out").stdout)
    assert json.loads(sircplus("inspect", tmp_path / "out", "--json").stdout)["id"] == manifest.id


def test_command_python_and_http_agree(bundle, server, digits):
    classifier, listed = (
        SelectiveClassifier.load(bundle),
        rows(sircplus("predict", bundle, digits / "samples", "--format", "jsonl")),
    )
    assert [row["path"] for row in listed] == [str(p) for p in sorted(digits.glob("samples/*/*"))]
    for row in listed:
        path = digits / row.pop("path")
        for other in (classifier.predict(path).model_dump(), server.predict(path).json()):
            assert other.keys() == row.keys()
            assert other["confidence"] == pytest.approx(row["confidence"], rel=1e-4, abs=1e-4)
            assert (other["decision"], other["reason"]) == (row["decision"], row["reason"])


def test_a_bad_file_gets_its_row_and_exit_code_1(bundle, digits, tmp_path):
    (tmp_path / "broken.png").write_text("text")
    good = digits / "samples/clean/digit-0.png"
    result = sircplus("predict", bundle, tmp_path, good, "--format", "jsonl", check=False)
    broken, answered = rows(result)
    assert (result.returncode, broken["code"], answered["decision"]) == (
        1,
        "unsupported_format",
        "accept",
    )


def test_names_stay_text(calibrate_digits, digits, tmp_path):
    names = ["=1+1", "[red]x\x1b[2J", *"23456789"]
    for index, name in enumerate(names):
        shutil.copytree(digits / "val" / str(index), tmp_path / "val" / name)
    bundle = calibrate_digits(val=tmp_path / "val", train=None, classes=names)
    for digit, name in enumerate(["@cmd.png", "two\nlines.png"]):
        shutil.copy(digits / f"samples/clean/digit-{digit}.png", tmp_path / name)
    arguments = ["predict", bundle, "@cmd.png", "two\nlines.png"]

    sheet = csv.DictReader(
        io.StringIO(sircplus(*arguments, "--format", "csv", cwd=tmp_path).stdout)
    )
    assert [(row["path"], row["label"]) for row in sheet] == [
        ("'@cmd.png", "'=1+1"),
        ("two\nlines.png", names[1]),
    ]
    table = sircplus(*arguments, cwd=tmp_path).stdout
    assert len(table.splitlines()) == 3
    for shown in (table, sircplus("inspect", bundle).stdout):
        assert "[red]x\\x1b[2J" in shown


def test_retarget(bundle, tmp_path):
    result = sircplus("retarget", bundle, "--out", tmp_path / "out", "--coverage", "0.8")
    assert re.search(r"Expected rejection rate +(19\.\d|20\.0)%", result.stdout)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("inspect nowhere", "no bundle at nowhere"),
        ("inspect BUNDLE/..", "Did you mean"),
        ("inspect BUNDLE/manifest.json", "Did you mean"),
        ("predict BUNDLE nowhere", "nowhere does not exist"),
        ("predict BUNDLE .", "no images"),
        ("retarget BUNDLE --out b", "--recall, --coverage, --max-error, or --cost-wrong"),
        ("calibrate --model m.onnx --val . --out b --release 3", "No such option"),
        ("calibrate --model timm:resnet18 --val nowhere --out b", "nowhere does not exist"),
        ("calibrate --model m.onnx --val . --out b --mean red", "--mean"),
        ("calibrate --model m.onnx --val . --out b --mean 0.4 0.5 0.6", "Join a list"),
    ],
)
def test_a_mistake_gets_a_short_message(bundle, tmp_path, arguments, advice):
    result = sircplus(*arguments.replace("BUNDLE", str(bundle)).split(), cwd=tmp_path, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert advice in result.stderr


def test_the_demo_accepts_digits_and_rejects_the_rest(tmp_path):
    shown = sircplus("demo", "--folder", tmp_path).stdout
    assert len(re.findall(r"digit-(\d) +accept +\1", shown)) >= 5
    assert re.search(r"-over-\d +reject", shown)
    assert len(re.findall(r"reject +unfamiliar", shown.partition("Not digits")[2])) == 6
    after, before = re.search(
        r"([\d.]+)% of the new class is accepted, from ([\d.]+)%", shown
    ).groups()
    assert float(after) < float(before) / 2
    assert (
        json.loads((tmp_path / "bundle/manifest.json").read_text())["id"] in shown.splitlines()[-1]
    )


def test_the_demo_names_the_extra_that_it_needs(tmp_path):
    program = "import sys, sircplus_cli.main as m; sys.modules['sklearn'] = None; m.main()"
    command = [sys.executable, "-c", program, "demo", "--folder", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "pip install '.[torch]'" in result.stderr) == (2, True)


def test_data_options_repeat(digits, digit_onnx, tmp_path):
    def halves(option, name):
        for part, classes in (("low", "01234"), ("high", "56789")):
            for label in classes:
                (folder := tmp_path / name / part).mkdir(parents=True, exist_ok=True)
                (folder / label).symlink_to(digits / name / label)
            yield from (option, folder)

    out, figures, samples = tmp_path / "bundle", tmp_path / "figures.json", digits / "samples"
    model = ["--model", digit_onnx, "--mean", "1", "--std", "1", "--resize", "squash"]
    outliers = ["--outliers", samples / "other", "--outliers", samples / "hard"]
    data = [*halves("--val", "val"), *halves("--train", "train"), *outliers]
    sircplus("calibrate", *model, *data, "--recipe", "paper", "--out", out)
    manifest = json.loads((out / "manifest.json").read_text())
    assert manifest["classes"] == list("0123456789")
    assert [manifest["counts"][name] for name in ("validation", "training")] == [600, 900]
    assert manifest["counts"]["outliers"] > 6
    sircplus("evaluate", out, *halves("--id", "test"), "--json", figures)
    assert json.loads(figures.read_text())["id_set"]["images"] == 297


def test_a_warning_is_shown_once(digits, digit_onnx, tmp_path):
    for folder in (digits / "val").iterdir():
        (tmp_path / "val" / folder.name).mkdir(parents=True)
        for path in sorted(folder.iterdir())[:3]:
            (tmp_path / "val" / folder.name / path.name).symlink_to(path)
    made = sircplus(
        *("calibrate", "--model", digit_onnx, "--val", tmp_path / "val", "--mean", 1, "--std", 1),
        *("--train", digits / "train", "--precision", "fp32", "--out", tmp_path / "bundle"),
        *("--resize", "squash"),
    )
    assert (made.stdout + made.stderr).count("the threshold is rough") == 1
    assert "the threshold is rough" in sircplus("inspect", tmp_path / "bundle").stdout


def test_an_ascii_locale_gets_plain_characters(digit_onnx, digits, tmp_path):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    for folder in (digits / "val").iterdir():
        shutil.copytree(folder, tmp_path / "val" / f"{folder.name}é")
    options = [
        "--val=val",
        "--out=out",
        "--mean=1",
        "--std=1",
        "--resize=squash",
        "--precision=fp32",
    ]
    for command in (
        ["calibrate", "--model", digit_onnx, *options],
        ["inspect", "out"],
        ["predict", "out", "val/0é"],
        ["audit", RELEASED.with_name("review-labelled") / "folder", "--html=audit.html"],
        ["evaluate", "--help"],
    ):
        assert sircplus(*command, env=ascii_only, cwd=tmp_path).stdout.isascii()
    table = sircplus("predict", "out", "val/0é", "--format=csv", env=ascii_only, cwd=tmp_path)
    first = next(csv.DictReader(io.StringIO(table.stdout)))
    assert (first["label"], first["path"][:7]) == ("0é", "val/0é/")


def test_an_address_is_not_taken_for_a_folder(bundle, digits, tmp_path):
    for command in (
        ["retarget", bundle, "--recall=0.9", "--out=s3://bucket/bundle"],
        ["evaluate", bundle, "--id", digits / "test", "--json=gs://bucket/a.json"],
        ["serve", bundle, "--port=0", "--review-folder=s3://bucket/review"],
        ["inspect", "abfss://bucket/bundle"],
    ):
        refusal = sircplus(*command, check=False, cwd=tmp_path, timeout=60)
        assert (refusal.returncode, "only local paths" in refusal.stderr) == (2, True)
    assert not list(tmp_path.iterdir())
