import json
import os
import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from sircplus import SelectiveClassifier
from sircplus.errors import UsageError
from sircplus.scores import SCORES
from sircplus_calibration import evaluate
from sircplus_calibration.evaluation.image_sets import noise_image
from sircplus_calibration.fitting.confidence.recipes import PAPER_COMBINATIONS

NOISE = {"ood": ["noise"], "noise_images": 40}


def served(bundle, folder):
    """The labels, and what the classifier answers one image at a time."""
    paths = sorted(folder.glob("*/*.png"))
    classifier = SelectiveClassifier.load(bundle)
    answers = list(map(classifier.predict, paths))
    right = np.array(
        [a.prediction.label == p.parent.name for a, p in zip(answers, paths, strict=True)]
    )
    return paths, right, answers, [classifier.predict(noise_image(i)) for i in range(40)]


def strict_json(path):
    def refuse(constant):
        raise AssertionError(constant)

    return json.loads(path.read_text(encoding="utf-8"), parse_constant=refuse)


def folder_of(folder, **images):
    for name, paths in images.items():
        (folder / name).mkdir(parents=True)
        for index, path in enumerate(paths):
            shutil.copy(path, folder / name / f"{index}.png")
    return folder


@pytest.fixture(scope="module")
def noisy_labels(digits, tmp_path_factory):
    """The test images with every seventh 3 filed as an 8, so that there are mistakes for sure."""
    folder = shutil.copytree(digits / "test", tmp_path_factory.mktemp("noisy") / "test")
    for path in sorted((folder / "3").iterdir())[::7]:
        path.rename(folder / "8" / f"moved-{path.name}")
    return folder


@pytest.fixture(scope="module")
def paper_bundle(calibrate_digits):
    return calibrate_digits(recipe="paper", precision="fp32")


@pytest.fixture(scope="module")
def on_paper_bundle(paper_bundle, noisy_labels):
    return evaluate(paper_bundle, id=noisy_labels, **NOISE)


@pytest.fixture(scope="module")
def cascade(calibrate_digits, digit_net):
    """The fast model has the same features and a disturbed head."""
    fast = nn.Sequential(*list(digit_net)[:-1], nn.Linear(64, 10))
    fast[-1].load_state_dict(digit_net[-1].state_dict())
    with torch.no_grad():
        fast[-1].weight += 0.03 * torch.randn(10, 64, generator=torch.Generator().manual_seed(0))
    return calibrate_digits(fast_model=fast, recipe="paper", precision="fp32")


@pytest.mark.parametrize("kind", ["bundle", "cascade"])
def test_the_served_row_is_what_the_classifier_answers(kind, request, noisy_labels):
    bundle = request.getfixturevalue(kind)
    found = evaluate(bundle, id=noisy_labels, alpha=0.8, beta=0.3, **NOISE)
    paths, right, answers, noise = served(bundle, noisy_labels)
    accepted = np.array([answer.accepted for answer in answers])
    confidence = np.array([answer.confidence for answer in answers])
    c, e, o = accepted.mean(), (accepted & ~right).mean(), np.mean([a.accepted for a in noise])

    assert next(iter(found.scores)) == "served"
    auroc = found.scores["served"].wrong_auroc.value
    assert auroc == pytest.approx(roc_auc_score(right, confidence), abs=1e-3)
    point = found.at_threshold
    assert (point.coverage.value, point.ood_accepted["noise"].value) == (c, o)
    assert point.recall.value == accepted[right].mean()
    assert point.accepted_error.value == pytest.approx(e / c)
    assert point.risk.value == pytest.approx((0.24 * e + 0.14 * o) / (0.8 * c + 0.2 * o))
    assert point.risk_without_rejection == pytest.approx(0.24 * (~right).mean() + 0.14)
    if kind == "cascade":
        assert 0 < point.early_exit_rate.value == np.mean([a.stage == 0 for a in answers])

    assert len(found.classes) == 10
    for figures in found.classes:
        own = np.array([path.parent.name == figures.name for path in paths])
        assert (figures.images, figures.rejected) == (own.sum(), (own & ~accepted).sum())
        assert figures.recall == accepted[own & right].mean()
        assert figures.accepted_error == (~right[own & accepted]).mean()
    assert found.mistakes[0].path == str(paths[np.where(right, -np.inf, confidence).argmax()])


def test_every_score_is_there(on_paper_bundle):
    listed = {*on_paper_bundle.scores, *on_paper_bundle.skipped_scores}
    assert listed == {"served", *SCORES, *PAPER_COMBINATIONS} - {"synthetic_outliers"}
    assert on_paper_bundle.scores["sirc_plus_entropy"] == on_paper_bundle.scores["served"]
    assert on_paper_bundle.id_set.used_in_calibration == 0


def test_parameters_change_only_the_compared_scores(paper_bundle, noisy_labels, on_paper_bundle):
    before = on_paper_bundle
    after = evaluate(paper_bundle, id=noisy_labels, neighbours=1, top_m=2, gamma=0.5, **NOISE)
    warmer = evaluate(paper_bundle, id=noisy_labels, temperature=5, **NOISE)
    assert before.at_threshold == after.at_threshold == warmer.at_threshold
    assert before.scores["served"] == after.scores["served"] == warmer.scores["served"]
    assert before.scores["sirc_msp_knn"] == after.scores["sirc_msp_knn"]
    for name in ("knn", "gen", "energy_top_m"):
        assert before.scores[name] != after.scores[name]
    assert before.scores["msp"] != warmer.scores["msp"]


def test_a_served_single_score_is_its_own_row(calibrate_digits, noisy_labels, tmp_path):
    bundle = calibrate_digits(score="msp", temperature=0.05, precision="fp32")  # so it saturates
    found = evaluate(bundle, id=noisy_labels, html=tmp_path / "report.html", **NOISE)
    assert found.scores["served"] == found.scores["msp"]
    assert "serves one score" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_it_warns_of_calibration_images_under_any_name(bundle, digits, tmp_path):
    def some(part):
        return sorted((digits / part / "1").iterdir())[:4]

    mixed = folder_of(tmp_path / "mixed", **{"1": some("val") + some("train") + some("test")})
    found = evaluate(bundle, id=mixed, alpha=0.3)
    assert found.id_set.used_in_calibration == 8
    assert any("8 of the 12 images in 'mixed' were used" in text for text in found.warnings)
    assert found.alpha == 1
    assert any("α is 1" in text for text in found.warnings)


@pytest.mark.parametrize("case", ["all right", "all wrong", "tied", "none answered"])
def test_degenerate_sets_give_strict_json_and_a_report(case, paper_bundle, digits, tmp_path):
    paths, right, answers, noise = served(paper_bundle, digits / "test")
    ones = [p for p, r, a in zip(paths, right, answers, strict=True) if r and a.accepted]
    ones = [path for path in ones if path.parent.name == "1"][:6]
    noise_image(int(np.argmin([answer.confidence for answer in noise]))).save(tmp_path / "n.png")
    images = {
        "all right": {"1": ones},
        "all wrong": {"2": ones},
        "tied": {"1": ones[:1] * 3, "2": ones[:1]},
        "none answered": {"1": [tmp_path / "n.png"]},
    }[case]
    files = {"json": tmp_path / "new/out.json", "html": tmp_path / "out.html"}
    evaluate(paper_bundle, id=folder_of(tmp_path / "id", **images), fail_above=0.2, **files)

    document = strict_json(files["json"])
    risk = {"all right": 0, "all wrong": 0.5, "tied": 0.125, "none answered": None}[case]
    assert document["gate"] == {"limit": 0.2, "risk": risk, "passed": risk in (0, 0.125)}
    auroc = document["scores"]["served"]["wrong_auroc"]
    assert auroc == ({"value": 0.5, "low": 0.5, "high": 0.5} if case == "tied" else None)
    words = files["html"].read_text(encoding="utf-8").replace(">", " ").replace("%", " ").split()
    assert not {"nan", "None", "inf"} & set(words)


def test_it_warns_of_a_missed_target_and_a_shut_out_class(paper_bundle, digits, tmp_path):
    paths, right, answers, _ = served(paper_bundle, digits / "test")
    refused = next(p for p, r, a in zip(paths, right, answers, strict=True) if r and not a.accepted)
    folder = folder_of(tmp_path / "id", **{refused.parent.name: [refused] * 6})
    found = evaluate(paper_bundle, id=folder, html=tmp_path / "out.html")
    assert any("misses its target" in text for text in found.warnings)
    assert (found.classes[0].recall, found.classes[0].accepted_error) == (0, None)
    assert "Most images are rejected in 1 class" in (tmp_path / "out.html").read_text("utf-8")


def test_ood_sets_keep_their_names_apart(bundle, digits, tmp_path, monkeypatch):
    others = sorted((digits / "samples/other").iterdir())
    folder_of(tmp_path / "a", things=others[:2], **{os.fsdecode(b"caf\xe9"): others[:1]})
    folder_of(tmp_path / "b", things=others[:3])
    folder_of(tmp_path, noise=others[:4])
    (tmp_path / "noise/broken.png").write_bytes(b"not an image")
    monkeypatch.chdir(tmp_path)
    found = evaluate(bundle, id=digits / "test", ood=["a", "b", "noise"], json="j", html="h")
    assert [(s.name, s.images, s.unreadable) for s in found.ood_sets[1:]] == [
        ("things", 2, 0),
        ("things (2)", 3, 0),
        ("noise", 4, 1),
    ]
    assert strict_json(tmp_path / "j")["ood_sets"][0]["name"].startswith("caf")


def test_mistakes_are_refused_before_the_run(bundle, digits, tmp_path):
    broken = tmp_path / "broken"
    (broken / "1").mkdir(parents=True)
    (broken / "1/a.png").write_bytes(b"the run would stop here")
    for options, cause in [
        ({}, "cannot be read"),
        ({"id": digits / "samples/other"}, "has no labels"),
        ({"id": digits / "samples"}, "not one of the model's classes"),
        ({"ood": tmp_path / "absent"}, "does not exist"),
        ({"json": tmp_path}, "is a folder"),
        ({"html": broken / "1/a.png/report.html"}, "Cannot write"),
        ({"html": bundle / "report.html"}, "inside the bundle"),
        ({"json": tmp_path / "x", "html": tmp_path / "x"}, "same file"),
        ({"alpha": 0}, "alpha"),
        ({"fail_above": 5}, "fail_above"),
        ({"fail_above": float("nan")}, "fail_above"),
        ({"checkpoint": "best.pt"}, "--model"),
    ]:
        with pytest.raises(UsageError, match=cause):
            evaluate(bundle, **{"id": broken} | options)
