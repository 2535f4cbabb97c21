"""The report inside a bundle. It reads stored scores alone, so it holds no image and no path."""

import numpy as np

from sircplus.bundle.manifest import OperatingPoint
from sircplus.bundle.reading import Bundle
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.bundle.target_text import cost_verdict
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.evaluation.metrics import ID, Costs
from sircplus_calibration.evaluation.outcomes import Outcomes
from sircplus_calibration.evaluation.reliability import held_out_reliability
from sircplus_calibration.report.canvas import kinds, styled
from sircplus_calibration.report.page import render
from sircplus_calibration.report.risk_plots import RISK_AT_95, cost_curves, risk_curves
from sircplus_calibration.report.score_plots import histograms, planes

_ERROR_RATE = Costs(alpha=1, beta=1)
_EVEN = Costs(alpha=0.5, beta=0.5)


def calibration_report(bundle: Bundle) -> str:
    """The page, for the precision that is served where the bundle was made."""
    manifest = bundle.manifest
    precision = manifest.fastest_precision
    point = manifest.operating_points[precision]
    outcomes, recipe = _stored_outcomes(bundle, point), manifest.variants(point)[-1].recipe
    groups = kinds(outcomes, "Outliers")
    with styled():
        plots = {
            "histograms": histograms(outcomes, groups),
            "planes": planes(outcomes, groups, recipe),
        }
        if outcomes.correct.any():
            curves = {"Served": outcomes.served_sweep().curve()}
            if recipe.secondaries:
                last = outcomes.stages[-1]
                primary = outcomes.last_stage_sweep(last["confidence"] + last["penalty"])
                curves[f"{recipe.primary} alone"] = primary.curve()
            plots["risk"] = risk_curves(outcomes, curves, _ERROR_RATE, "Answers that are wrong (%)")
            if not outcomes.inside.all():
                plots["costs"] = cost_curves(curves, _EVEN, RISK_AT_95)
    classes = outcomes.by_class(manifest.classes)
    return render(
        "calibration.html",
        manifest,
        outcomes,
        classes,
        plots=plots,
        precision=precision,
        cost_verdict=cost_verdict(manifest.target, point.expected),
        reliability=held_out_reliability(bundle, point),
        notes=manifest.provenance.notes,
        warnings=manifest.provenance.warnings,
    )


def _stored_outcomes(bundle: Bundle, point: OperatingPoint) -> Outcomes:
    labels, stored = bundle.rows().labels, [s.scores for s in bundle.scored_variants(point)]
    stages = [ScoreTable.join(list(filter(None, (s.validation, s.outliers)))) for s in stored]
    outliers = (0, len(stages[-1]["confidence"]) - len(labels))
    sets = np.pad(np.full(len(labels), ID), outliers, constant_values=1)
    return Outcomes(point, stages, sets, np.pad(labels, outliers, constant_values=UNLABELLED))
