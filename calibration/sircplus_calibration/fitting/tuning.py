"""`--recipe tuned`: one secondary score, blended for this model against synthetic outliers."""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from sircplus.arrays import Array
from sircplus.scores import Parameters
from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus_calibration.fitting.recipes import fit_combination, fit_secondary
from sircplus_calibration.fitting.score_names import PAPER_RECIPE, PAPER_SECONDARIES
from sircplus_calibration.fitting.scoring import KIND_SIMILARITIES

BLEND = "familiarity"
INGREDIENTS = ("margin", "nci", *PAPER_SECONDARIES)
SYNTHETIC_SCORE = "synthetic_outliers"
# Each primary in the order tried, with (μ − a)/σ and bσ of its secondary. The paper's 3 and 1 let
# so good a secondary act too late.
GATES = {"entropy": (1.25, 2.5), "msp": (1.0, 3.0)}
NEEDED_SCORES = (*GATES, *INGREDIENTS, SYNTHETIC_SCORE)

_FEWEST_CORRECT = 40
_FEWEST_WRONG = 10
# Fixed, since a learned weight would overrate the very outliers that this score was made from.
_SYNTHETIC_WEIGHT = 0.3
# Of what should be refused. Against outliers alone, the blend lets more wrong answers through.
_MISTAKES_SHARE = 0.2
_RISK_ALLOWANCE = 0.005
_AUROC_ALLOWANCE = 0.01


@dataclass(frozen=True)
class Choice:
    """`primary` is None where the paper recipe stays."""

    primary: str | None
    why: str


@dataclass(frozen=True)
class Tuning:
    """`validation` holds the unreserved rows only."""

    validation: ScoreTable
    correct: Array
    synthetic: ScoreTable
    kinds: Array
    parameters: Parameters

    def choose(self) -> Choice:
        if self.correct.sum() < _FEWEST_CORRECT:
            return Choice(None, "Kept the paper recipe: there are too few images to tune on.")
        paper = self.recipe(None)
        before = self._judge(
            *(paper.apply(t)["confidence"] for t in (self.validation, self.synthetic))
        )
        for primary in GATES:
            after = self._judge(*self._cross_validate(primary))
            accepted, risk, auroc = after - before
            if accepted < 0 and risk <= _RISK_ALLOWANCE and auroc >= -_AUROC_ALLOWANCE:
                return Choice(primary, self._explain(primary, before[0], after[0]))
        return Choice(
            None,
            "Kept the paper recipe: in cross-validation no tuned one refused more synthetic "
            "outliers and still told right answers from wrong ones as well.",
        )

    def recipe(self, primary: str | None) -> Recipe:
        if primary is None:
            return fit_combination(PAPER_RECIPE, self.validation, self.parameters)
        blend = self._weights()
        values = sum(weight * self.validation[name] for name, weight in blend.items())
        offset, slope = GATES[primary]
        secondary = fit_secondary(
            BLEND, np.asarray(values), offset=offset, slope=slope, blend=blend
        )
        secondaries = (secondary,) if secondary else ()
        return Recipe(primary=primary, secondaries=secondaries, parameters=self.parameters)

    def _pointing_the_right_way(self) -> list[str]:
        return [
            name
            for name in INGREDIENTS
            if fit_secondary(name, self.validation[name])
            and _auroc(self.validation[name][self.correct], self.synthetic[name]) > 0.5
        ]

    def _weights(self) -> dict[str, float]:
        """A logistic regression of correct images against the rest, with no negative weight."""
        weights, names = {}, self._pointing_the_right_way()
        groups = np.append(np.where(self.correct, 0, 1), np.full(len(self.kinds), 2))
        shares = np.array([1, _MISTAKES_SHARE, 1 - _MISTAKES_SHARE])
        row_weights = shares[groups] / np.bincount(groups)[groups]
        while names:
            ours, theirs = (
                np.column_stack([t[n] for n in names]) for t in (self.validation, self.synthetic)
            )
            rows = (np.vstack([ours, theirs]) - ours.mean(axis=0)) / ours.std(axis=0)
            model = LogisticRegression(C=500, max_iter=1000)
            standardized = model.fit(rows, groups == 0, row_weights).coef_[0]
            if standardized.min() > 0:
                raw = standardized / ours.std(axis=0)
                weights = dict(zip(names, (raw / (ours @ raw).std()).tolist(), strict=True))
                break
            names.pop(standardized.argmin())
        if spread := fit_secondary(SYNTHETIC_SCORE, self.validation[SYNTHETIC_SCORE]):
            weights[SYNTHETIC_SCORE] = _SYNTHETIC_WEIGHT / spread.deviation
        return weights

    def _cross_validate(self, primary: str) -> tuple[Array, Array]:
        """Each fold holds out some images and one whole kind of outlier."""
        kinds = np.unique(self.kinds)
        folds = np.arange(len(self.correct)) % len(kinds)
        images, outliers = np.empty(len(folds)), np.empty(len(self.kinds))
        for kind in kinds:
            validation, synthetic = (
                _without_kind(t, kind) for t in (self.validation, self.synthetic)
            )
            held, unseen = folds == kind, self.kinds == kind
            recipe = Tuning(
                validation.rows(~held),
                self.correct[~held],
                synthetic.rows(~unseen),
                self.kinds[~unseen],
                self.parameters,
            ).recipe(primary)
            images[held] = recipe.apply(validation.rows(held))["confidence"]
            outliers[unseen] = recipe.apply(synthetic.rows(unseen))["confidence"]
        return images, outliers

    def _judge(self, images: Array, outliers: Array) -> Array:
        """Outliers accepted and risk, steadied over 93–97% recall, and the AUROC of mistakes."""
        right, wrong = images[self.correct], images[~self.correct]
        thresholds = np.quantile(right, np.linspace(0.03, 0.07, 9))[:, None]
        admitted, accepted = (outliers >= thresholds).mean(), images >= thresholds
        risk = 0.5 * ((accepted & ~self.correct).mean() + admitted) / (accepted.mean() + admitted)
        return np.array(
            [admitted, risk, _auroc(right, wrong) if len(wrong) >= _FEWEST_WRONG else 0]
        )

    def _explain(self, primary: str, before: float, after: float) -> str:
        wrong_way = [name for name in INGREDIENTS if name not in self._pointing_the_right_way()]
        dropped = (
            f" Left out, for pointing the wrong way: {', '.join(wrong_way)}." if wrong_way else ""
        )
        return (
            f"Tuned the recipe: {primary}, with {BLEND} blended from {', '.join(self._weights())}. "
            f"In cross-validation it accepted {after:.1%} of synthetic outliers, where the paper "
            f"recipe accepted {before:.1%}.{dropped}"
        )


def _without_kind(table: ScoreTable, kind: int) -> ScoreTable:
    others = np.delete(table[KIND_SIMILARITIES], kind, axis=1)
    return ScoreTable(table | {SYNTHETIC_SCORE: -others.mean(axis=1)})


def _auroc(higher: Array, lower: Array) -> float:
    is_higher = np.repeat([True, False], [len(higher), len(lower)])
    return float(roc_auc_score(is_higher, np.concatenate([higher, lower])))
