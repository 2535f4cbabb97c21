"""A bundle of each released format, with the answers that it gave then. Never remake them.

Its networks learned scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak).
"""

import json
from pathlib import Path

import pytest

from sircplus import SelectiveClassifier
from sircplus_calibration import evaluate, retarget


@pytest.fixture(params=[1, 2])
def release(request):
    return Path(__file__).parent / "released" / f"format-{request.param}"


def test_it_gives_the_same_answers(release):
    for precision, answers in json.loads((release / "answers.json").read_text()).items():
        classifier = SelectiveClassifier.load(release / "bundle", device="cpu", precision=precision)
        # On another CPU an INT8 activation may round the other way.
        tolerance = 1e-3 if precision == "fp32" else 0.05
        for name, (decision, reason, label, stage, confidence) in answers.items():
            answer = classifier.predict(release.with_name("format-1") / "images" / name)
            assert (answer.decision, answer.reason, answer.stage) == (decision, reason, stage)
            assert answer.prediction.label == label
            assert answer.confidence == pytest.approx(confidence, rel=tolerance, abs=tolerance)


def test_format_1_says_how_likely_an_answer_is_right():
    release = Path(__file__).parent / "released/format-1"
    classifier = SelectiveClassifier.load(release / "bundle", device="cpu", precision="fp32")
    digit, blank = (
        classifier.predict(release / "images" / n) for n in ("digit-1.png", "blank.png")
    )
    assert digit.chance_right > 0.9 > 0.1 > blank.chance_right


def test_it_can_be_retargeted_and_evaluated(release, digits, tmp_path):
    moved = retarget(release / "bundle", out=tmp_path / "bundle", coverage=0.8)
    rejected = moved.manifest.operating_points["fp32"].expected.rejection_rate.value
    assert rejected == pytest.approx(0.2, abs=0.005)
    found = evaluate(tmp_path / "bundle", id=digits / "test")
    assert found.at_threshold.coverage.value == pytest.approx(0.8, abs=0.07)
    assert not found.skipped_scores
