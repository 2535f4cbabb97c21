"""The manual's examples run, its figures follow from the method, and its links lead somewhere."""

import csv
import json
import re
import shutil
from xml.etree import ElementTree

import pytest
import torch
from scipy.stats import beta

from sircplus.bundle.reading import read_manifest
from sircplus_calibration.data.datasets import read_dataset
from tests.support.docs import ROOT, code_blocks, run_python, run_shell
from tests.support.processes import Server

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MY_NETS = """
import torch
from sircplus_calibration.demo.model import DigitNet

def trained():
    network = DigitNet()
    network.load_state_dict(torch.load("best.pt"))
    return network
"""


@pytest.fixture
def project(digits, digit_net, digit_onnx, bundle, tmp_path):
    """A folder with the files that the examples name."""
    (tmp_path / "data").mkdir()
    for name in ("train", "val", "test"):
        (tmp_path / "data" / name).symlink_to(digits / name)
    for name in ("ood", "outliers"):
        (tmp_path / "data" / name).symlink_to(digits / "samples/other")
    for file in digit_onnx.parent.iterdir():  # its weights lie beside it
        shutil.copy(file, tmp_path / ("model.onnx" if file == digit_onnx else file.name))
    shutil.copy(digits / "samples/clean/digit-0.png", tmp_path / "digit.png")
    shutil.copytree(bundle, tmp_path / "bundle")
    torch.save(digit_net.state_dict(), tmp_path / "best.pt")
    (tmp_path / "my_nets.py").write_text(MY_NETS)
    return tmp_path


def run_page(page, folder):
    """The output of its Python examples, after its commands."""
    for example in code_blocks(page, "sh"):
        run_shell(example, folder)
    return [run_python(example, folder) for example in code_blocks(page, "python")]


def test_getting_started(project):
    """With the digits in the place of the reader's model, and a port that is free."""
    *before, serve, curl, audit = code_blocks("docs/getting-started.md", "sh")
    theirs = "timm:resnet18 --checkpoint best.pt --second-opinion auto"
    for example in before:
        run_shell(example.replace(theirs, "model.onnx --mean 1 --std 1 --resize squash"), project)
    assert read_manifest(project / "bundle").target.kind == "cost"

    variable, _, _, bundle, option, folder = serve.split()
    shutil.copy(project / "digit.png", project / "photo.jpg")
    options = (option, project / folder, "--review-accepted", 1, "--review-rejected", 1)
    with Server(project / bundle, *options, env=dict([variable.split("=")])) as server:
        answer = json.loads(run_shell(curl.replace("http://127.0.0.1:8080", server.url), project))
        assert server.client.get("/review").status_code == 200
    assert answer["prediction"]["label"] == "0"
    (project / "labels.csv").write_text(f"prediction_id,label\n{answer['prediction_id']},0\n")
    run_shell(f"{audit.strip()} --labels labels.csv --json audit.json", project)
    assert json.loads((project / "audit.json").read_text())["stored"] == 1


def test_calibration(project):
    (printed,) = run_page("docs/calibration.md", project)
    assert printed.startswith("accept 0 ")
    answers = list(csv.DictReader((project / "answers.csv").read_text().splitlines()))
    assert len(answers) == len(list((project / "data/test").glob("*/*")))
    recipe = read_manifest(project / "other-bundle").stages[0].variants["fp32"].recipe
    assert recipe.score_names == ["msp", "knn", "known_outliers"]


def test_targets(project):
    run_page("docs/targets.md", project)
    names = ("strict", "busy", "thrifty")
    kinds = [read_manifest(project / f"{name}-bundle").target.kind for name in names]
    assert kinds == ["max_error", "coverage", "cost"]


def test_evaluation(project):
    (printed,) = run_page("docs/evaluation.md", project)
    figures = json.loads((project / "figures.json").read_text())
    assert figures["gate"]["passed"]
    assert str(figures["at_threshold"]["risk"]["value"]) in printed


EXPORTS = {
    "SageMaker Ground Truth": json.dumps(
        {"source-ref": "s3://b/1.png", "JOB-metadata": {"class-name": "cat"}}
    ),
    "Vertex AI, JSON Lines": json.dumps(
        {"imageGcsUri": "gs://b/1.png", "classificationAnnotation": {"displayName": "cat"}}
    ),
    "Vertex AI, CSV": "TRAINING,gs://b/2.png,dog\nUNASSIGNED,gs://b/1.png,cat",
    "FiftyOne": '{"classes": ["dog", "cat"], "labels": {"1": 1}}',
    "CVAT": '<annotations><image name="1.png"><tag label="cat"/></image></annotations>',
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_the_conversions_of_other_tools_exports(tool, tmp_path):
    line = re.search(rf"\| {tool} \| `(.*?)`", (ROOT / "docs/data.md").read_text())[1]
    rows = eval(line, {"text": EXPORTS[tool], "json": json, "csv": csv, "ElementTree": ElementTree})
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    (tmp_path / "1.png").touch()
    found = read_dataset(tmp_path / "labels.csv", "val", [tmp_path])
    assert (found.paths, found.labels) == ([tmp_path / "1.png"], ["cat"])


def test_the_table_of_recalls():
    """The recall of the k-th smallest of n scores follows Beta(n + 1 − k, k)."""
    page = (ROOT / "docs/targets.md").read_text()
    rows = re.findall(r"^\| ([\d,]+) \| ([\d.]+)–([\d.]+)% \|", page, re.M)
    assert rows
    for count, *ends in rows:
        size = int(count.replace(",", ""))
        rank = (size + 1) // 20
        exact = beta.interval(0.95, size + 1 - rank, rank)
        digits = len(ends[0].partition(".")[2])
        assert [f"{100 * end:.{digits}f}" for end in exact] == ends


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
