"""The two pages that are about one bundle: its own report, and that of an evaluation."""

from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from sircplus.bundle.manifest import Manifest, OperatingPoint
from sircplus.bundle.reading import Bundle
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.evaluation.comparison import Compared
from sircplus_calibration.evaluation.metrics import ID, Costs, Curve
from sircplus_calibration.evaluation.outcomes import Outcomes, held_out_reliability
from sircplus_calibration.evaluation.results import SERVED, Evaluation
from sircplus_calibration.evaluation.summary import mistake_rows
from sircplus_calibration.fitting.thresholds.operating_point import rate
from sircplus_calibration.report import plots
from sircplus_calibration.report.page import render

_ERROR_RATE = Costs(alpha=1, beta=1)
_ERROR_AXIS = "Answers that are wrong (%)"
_EVEN = Costs(alpha=0.5, beta=0.5)
# The usual baseline, the paper's recipe, and a score made for OOD detection alone.
_PLOTTED = ("msp", "sirc_plus_entropy", "vim")
_CLASSES_SHOWN = 10
# With fewer images, chance alone would make some of many classes look shut out.
_FEWEST_TO_JUDGE_A_CLASS = 5
_MOST_DECIMALS = 3


class Headline(NamedTuple):
    """What becomes of 100 images, rounded so that the parts add up and none vanishes."""

    answered: float
    rejected: float
    wrong: float
    wrong_before: float
    ood_answered: float


def calibration_report(bundle: Bundle) -> str:
    """Build a bundle's own report from its stored scores, so that it holds no image and no path."""
    manifest = bundle.manifest
    point = manifest.operating_points[manifest.fastest_precision]
    outcomes, recipe = _stored_outcomes(bundle, point), manifest.variants(point)[-1].recipe
    drawn = {}
    if outcomes.correct.any():
        curves = {"Served": outcomes.served_sweep().curve()}
        if recipe.secondaries:
            last = outcomes.stages[-1]
            primary = outcomes.last_stage_sweep(last["confidence"] + last["penalty"])
            curves[f"{recipe.primary} alone"] = primary.curve()
        drawn["risk"] = plots.risk_curves(outcomes, curves, _ERROR_RATE, _ERROR_AXIS)
        if not outcomes.inside.all():
            drawn["costs"] = plots.cost_curves(curves, _EVEN, {"Risk@95": Curve.risk_at_95})
    return render(
        "calibration.html",
        **_shared_figures(manifest, outcomes, "Outliers", drawn),
        bundle=bundle,
        ood_tested=False,  # calibration's outliers may have fitted the score
        notes=manifest.provenance.notes,
        warnings=manifest.provenance.warnings,
        precision=manifest.fastest_precision,
        reliability=held_out_reliability(bundle, point),
    )


def evaluation_report(evaluation: Evaluation, measured: Compared) -> str:
    """Build an evaluation's report, which shows the network's input for each of its mistakes."""
    manifest, outcomes, scores = measured.classifier.manifest, measured.outcomes, evaluation.scores
    pictures = map(measured.pixels, mistake_rows(outcomes))
    costs, drawn = Costs(evaluation.alpha, evaluation.beta), {}
    if outcomes.correct.any():
        curves = {"Served": measured.sweeps[SERVED].curve()} | {
            name: measured.sweeps[name].curve()
            for name in _PLOTTED
            if name in scores and scores[name].aurr and scores[name] != scores[SERVED]
        }
        drawn["risk"] = plots.risk_curves(outcomes, curves, costs, "Risk (%)")
        if evaluation.ood_sets:
            measures = {"Risk@95": Curve.risk_at_95, "AURR": Curve.aurr}
            drawn["costs"] = plots.cost_curves(curves, costs, measures)
    return render(
        "evaluation.html",
        **_shared_figures(manifest, outcomes, "OOD", drawn),
        evaluation=evaluation,
        ood_tested=bool(evaluation.ood_sets),
        warnings=evaluation.warnings,
        precision=evaluation.precision,
        reliability=evaluation.reliability,
        mistakes=list(zip(evaluation.mistakes, pictures, strict=True)),
    )


def _shared_figures(
    manifest: Manifest, outcomes: Outcomes, ood_name: str, drawn: dict[str, bytes]
) -> dict[str, Any]:
    """Return what `base.html` shows, including the plots that are `drawn` already."""
    recipe = manifest.variants(outcomes.point)[-1].recipe
    classes = outcomes.by_class(manifest.classes)
    judged = [figures for figures in classes if figures.images >= _FEWEST_TO_JUDGE_A_CLASS]
    kinds = plots.kinds(outcomes, ood_name)
    return {
        "manifest": manifest,
        "point": outcomes.point,
        "recipe": recipe,
        "labelled": outcomes.labelled,
        "images": int(outcomes.inside.sum()),
        "has_ood": not outcomes.inside.all(),
        "accepted_error": rate(~outcomes.correct[outcomes.inside & outcomes.decisions.accepted]),
        "headline": headline_figures(outcomes),
        "plots": drawn,
        "histograms": plots.histograms(outcomes, kinds),
        "planes": plots.planes(outcomes, kinds, recipe),
        "classes": classes,
        "rejected_most": [figures for figures in classes[:_CLASSES_SHOWN] if figures.rejected],
        "shut_out": [figures for figures in judged if 2 * figures.rejected > figures.images],
        "classes_are_small": 2 * len(judged) < len(classes),
        "version": version("sircplus"),
    }


def headline_figures(outcomes: Outcomes) -> Headline:
    """Count how many of 100 images are answered, and how many wrongly."""
    shares = outcomes.shares
    answered, wrong = 100 * float(shares.right + shares.wrong), 100 * float(shares.wrong)
    wrong_before = 100 * float((~outcomes.correct[outcomes.inside]).mean())
    decimals = _decimals(answered, 100 - answered, wrong, wrong_before)
    answered, wrong, wrong_before = (round(n, decimals) for n in (answered, wrong, wrong_before))
    ood = 100 * float(shares.ood)
    ood = round(ood, _decimals(ood, 100 - ood))
    return Headline(answered, 100 - answered, wrong, wrong_before, ood)


def _decimals(*amounts: float) -> int:
    smallest = min((amount for amount in amounts if amount > 1e-9), default=100)
    if smallest >= 5:
        return 0
    return next((n for n in range(1, _MOST_DECIMALS) if smallest >= 10**-n), _MOST_DECIMALS)


def _stored_outcomes(bundle: Bundle, point: OperatingPoint) -> Outcomes:
    labels, stored = bundle.rows().labels, [s.scores for s in bundle.scored_variants(point)]
    stages = [ScoreTable.join(list(filter(None, (s.validation, s.outliers)))) for s in stored]
    outliers = (0, len(stages[-1]["confidence"]) - len(labels))
    sets = np.pad(np.full(len(labels), ID), outliers, constant_values=1)
    return Outcomes(point, stages, sets, np.pad(labels, outliers, constant_values=UNLABELLED))
