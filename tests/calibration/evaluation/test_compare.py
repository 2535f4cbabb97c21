"""`compare`, against the two bundles' own answers and against a known truth."""

import json

import numpy as np
import pytest

from sircplus_calibration import compare, retarget
from sircplus_calibration.evaluation.differences import paired_change
from tests.calibration.test_calibration import judge
from tests.support.processes import sircplus


def test_the_figures_and_flips_are_those_of_the_answers(
    bundle, calibrate_digits, small_onnx, digits
):
    other = calibrate_digits(small_onnx, input_size=8, cost_wrong=5, cost_review=1)
    found = compare(bundle, other, id=digits / "test", ood=digits / "samples")
    states = []
    for side, path in (("old", bundle), ("new", other)):
        accepted, right, _ = judge(path, digits / "test")
        unknown = judge(path, digits / "samples")[0].reshape(3, -1)
        cost = np.where(accepted, 5 * ~right, 1).mean() / 2 + np.where(unknown, 5, 1).mean() / 2
        wrong = (accepted & ~right).mean() + unknown.mean()
        assert {
            name: getattr(change, side) for name, change in found.figures.items()
        } == pytest.approx(
            {
                "answered_rightly": (accepted & right).mean(),
                "accepted_error": (~right[accepted]).mean(),
                "recall": accepted[right].mean(),
                "accuracy": right.mean(),
                "unknown_accepted": unknown.mean(),
                "accepted_error_with_unknown": wrong / (accepted.mean() + unknown.mean()),
                "cost": cost,
            }
        )
        assert getattr(found.ood_accepted["hard"], side) == pytest.approx(unknown[1].mean())
        states.append(accepted * np.where(right, 1, -1))
    paths = np.array(sorted(map(str, (digits / "test").glob("*/*"))))
    assert {flip.path for flip in found.flips if flip.label} == set(paths[states[0] != states[1]])
    assert found.figures["accuracy"].verdict == "worse"


def test_the_gate_and_the_report(bundle, digits, tmp_path):
    strict = tmp_path / "strict"
    retarget(bundle, out=strict, coverage=0.6, name="<i>strict</i> [red]")
    files = ["--json", tmp_path / "found.json", "--html", tmp_path / "found.html"]
    words = ["--id", digits / "test", "--max-loss", 0.03]
    failed = sircplus("compare", bundle, strict, *words, *files, check=False)
    assert failed.returncode == 1
    assert "<i>strict</i> [red]" in failed.stdout
    found = json.loads((tmp_path / "found.json").read_text())
    assert list(found["gate"]["failed"]) == ["answered_rightly"]
    page = (tmp_path / "found.html").read_text()
    assert "&lt;i&gt;strict" in page
    assert 24 <= page.count("data:image/jpeg") < len(found["flips"])

    same = compare(bundle, bundle, id=digits / "test", max_loss=0.03)
    assert same.gate.passed
    assert not same.flips
    assert not compare(bundle, bundle, id=digits / "test", max_loss=0.001).gate.passed


@pytest.mark.parametrize(
    ("images", "gained", "lost"), [(50, 0.02, 0), (200, 0.1, 0.03), (900, 0.002, 0.002)]
)
def test_the_intervals_cover_the_true_difference(images, gained, lost):
    """In the accepted error. Old accepts the first two kinds of image, and new the middle two."""
    random = np.random.default_rng(0)
    shares, errors = (
        np.array([lost, 0.7, gained, 0.3 - gained - lost]),
        np.array([0.5, 0.05, 0.6, 1]),
    )
    old, new = (shares[s] @ errors[s] / shares[s].sum() for s in (slice(0, 2), slice(1, 3)))
    covered = []
    for _ in range(600):
        kinds = random.choice(4, images, p=shares)
        wrong, accepted = random.random(images) < errors[kinds], [kinds < 2, kinds % 3 > 0]
        found = paired_change([a & wrong for a in accepted], accepted, higher_is_better=False)
        covered.append(found.difference.low <= new - old <= found.difference.high)
    assert np.mean(covered) >= 0.93
