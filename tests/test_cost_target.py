"""A cost target, from `calibrate` to the service."""

import csv
import io
import re
import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

from sircplus import SelectiveClassifier
from sircplus.bundle.reading import read_manifest
from sircplus_calibration import evaluate, retarget
from sircplus_cli.main import app
from tests.support.processes import Server, sircplus


@pytest.fixture(scope="module")
def priced(calibrate_digits, digits, small_onnx):
    """A cascade."""
    costs = {"cost_wrong": 20, "cost_review": 1, "cost_missing": {"8": 60}, "unknown_share": 0.05}
    return calibrate_digits(
        **costs,
        always_review="3",
        fast_model=small_onnx,
        outliers=digits / "samples/other",
        precision="fp32",
    )


def test_evaluate_gives_the_cost_and_the_error_of_the_live_answers(priced, digits):
    classifier = SelectiveClassifier.load(priced)
    known, unknown = sorted((digits / "test").glob("*/*")), sorted((digits / "test/1").iterdir())
    answers = list(classifier.predict_many(known))
    accepted = np.array([answer.accepted for answer in answers])
    said = np.array([answer.prediction.label for answer in answers])
    labels = np.array([path.parent.name for path in known])
    passing = np.mean([answer.accepted for answer in classifier.predict_many(unknown)])
    wrong = accepted & (said != labels)
    known_cost = np.mean(~accepted + wrong * np.where(labels == "8", 60, 20))

    found = evaluate(priced, id=digits / "test", ood=digits / "test/1")
    figures = found.at_threshold
    assert figures.cost.value == pytest.approx(0.95 * known_cost + 0.05 * (1 + 19 * passing))
    assert figures.accepted_error_with_unknown.value == pytest.approx(
        (0.95 * wrong.mean() + 0.05 * passing) / (0.95 * accepted.mean() + 0.05 * passing)
    )
    assert sum(q.stated * q.images for q in found.reliability) == pytest.approx(
        sum(answer.chance_right for answer in answers), abs=0.01
    )
    assert any("--outliers" in advice for advice in found.advice)
    for answer in answers:
        withheld = answer.prediction.label == "3"
        assert (answer.reason == "always_review") == withheld
        assert answer.accepted == (answer.confidence >= answer.threshold and not withheld)
        assert (answer.explanation is None) == answer.accepted


def test_evaluate_says_when_a_bundle_costs_more_than_reviewing_everything(bundle, digits, tmp_path):
    retarget(bundle, out=tmp_path / "lenient", coverage=0.99)
    found = evaluate(tmp_path / "lenient", id=digits / "test", cost_wrong=5000, cost_review=1)
    assert "times as much as reviewing everything" in found.advice[0]
    assert found.advice[1].endswith("--cost-wrong 5000 --cost-review 1")


def test_advice_keeps_the_unknown_share_or_says_which_it_assumed(priced, digits):
    costs = {"id": digits / "test", "cost_wrong": 5000, "cost_review": 1}
    assert "--unknown-share 0.05" in " ".join(evaluate(priced, **costs).advice)
    found = evaluate(priced, **costs, ood=digits / "test/1", unknown_share=0.5)
    assert found.advice[0].startswith("If 50.0% of traffic is like --ood, this costs")


def test_each_line_of_the_summary_gives_its_figures(priced, tmp_path):
    shown = sircplus("inspect", priced).stdout
    lines = re.findall(r"([\d.]+)% +\S+ +[\d.]+ +(--.*)", shown)
    assert len(lines) >= 3
    assert "reviewing everything" in shown
    for answered, options in lines:
        own, words = "this bundle" in options, shlex.split(options.replace("(this bundle)", ""))
        out = str(tmp_path / "new")
        assert (
            CliRunner().invoke(app, ["retarget", str(priced), "--out", out, *words]).exit_code == 0
        )
        manifest = read_manifest(tmp_path / "new")
        rejected = manifest.operating_points["fp32"].expected.rejection_rate.value
        assert 100 * (1 - rejected) == pytest.approx(float(answered), abs=0.051)
        assert (manifest.id == read_manifest(priced).id) == own


def test_a_withheld_class_stays_so_until_it_is_released(priced, tmp_path):
    out = tmp_path / "new"
    moved = retarget(priced, out=out, always_review=["5"]).manifest.target
    assert (moved.prices, moved.always_review) == (read_manifest(priced).target.prices, (3, 5))
    assert retarget(out, out=out, recall=0.9).manifest.target.always_review == (3, 5)
    assert retarget(out, out=out, release="3").manifest.target.always_review == (5,)


def test_predict_gives_the_chance_and_the_sentence(priced, digits):
    paths = digits / "samples/clean/digit-3.png", digits / "samples/other/stripes.png"
    withheld, strange = csv.DictReader(
        io.StringIO(sircplus("predict", priced, *paths, "--format", "csv").stdout)
    )
    assert float(withheld["chance_right"]) > 0.8 > 0.1 > float(strange["chance_right"])
    assert withheld["explanation"] == "Every answer of “3” goes to a person."


def test_the_service_counts_a_withheld_class_and_expects_the_unknown_images(priced, digits):
    with Server(priced) as server:
        answer = server.predict(digits / "samples/clean/digit-3.png").json()
        metrics = server.client.get("/metrics").text

    def sample(series):
        return float(re.search(re.escape(f"sircplus_{series} ") + r"(\S+)", metrics)[1])

    assert (answer["decision"], answer["reason"]) == ("reject", "always_review")
    assert sample('decisions_total{decision="reject",reason="always_review"}') == 1
    known = read_manifest(priced).operating_points["fp32"].expected.unfamiliar_rate.high
    assert sample('expected_rejections_total{bound="high",kind="unfamiliar"}') == pytest.approx(
        0.95 * known + 0.05
    )
