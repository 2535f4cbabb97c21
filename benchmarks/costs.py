"""How true `chance_right` is, and what the cost target and thresholds by class achieve.

Each task is calibrated and its test images are scored once. The splits then deal the scores of
`val` and `test` anew, and fit on as many as `val` has.
"""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.workspace import SIRCPLUS, Workspace, arguments, print_table
from sircplus import Prediction, SelectiveClassifier
from sircplus.arrays import Array
from sircplus.bundle.manifest import Prices, Target
from sircplus.bundle.stored_scores import CalibrationRows, ScoredVariant
from sircplus.decision import Decisions
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.evaluation.image_sets import read_id_set
from sircplus_calibration.evaluation.outcomes import reliability
from sircplus_calibration.evaluation.results import interval, points
from sircplus_calibration.fitting.thresholds.costs import image_costs
from sircplus_calibration.fitting.thresholds.guarantee import UnreachableTargetError
from sircplus_calibration.fitting.thresholds.rules import RuleFit
from tests.support.population import Population

RATIOS = (3, 10, 20)
MAX_ERROR = 0.1
SPLITS = 100
DRAWS = 100
POPULATIONS = {
    "alike classes": Population(),
    "unlike classes": Population(offsets=(-2, -1, 0, 0, 1, 2)),
    "3% wrong labels": Population(level=4, noise=0.03),
}


@dataclass(frozen=True)
class Task:
    """`images` has the validation rows first, then the test rows."""

    name: str
    stage: ScoredVariant
    images: ScoreTable
    validation: int
    served_chance: Array

    def splits(self) -> Iterator[tuple[ScoreTable, ScoreTable]]:
        for seed in range(SPLITS):
            order = np.random.default_rng(seed).permutation(len(self.images["label"]))
            yield (
                self.images.rows(order[: self.validation]),
                self.images.rows(order[self.validation :]),
            )

    def decide(self, fitted_on: ScoreTable, judged_on: ScoreTable, target: Target) -> Decisions:
        stage = replace(self.stage, scores=replace(self.stage.scores, validation=fitted_on))
        numbers = np.arange(len(fitted_on["label"]))
        rows = CalibrationRows(numbers, fitted_on["label"], numbers % 2 == 1, numbers[:0])
        return RuleFit([stage], rows, target).rule(advice=False).decide([judged_on])


def own_bundle(space: Workspace, name: str) -> Path:
    out, folder = space.work / f"{name}-{space.device}", space.data / name
    if not out.exists():
        command = [*SIRCPLUS, "calibrate", "--model", "timm:resnet18", "--out", out]
        command += ["--checkpoint", folder / "model.safetensors", "--device", space.device]
        command += ["--train", folder / "train", "--val", folder / "val"]
        command += ["--input-size", 128, "--resize", 146, "--precision", "fp32"]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    return out


def load_task(space: Workspace, name: str) -> Task:
    bundle = space.default_bundle if name == "imagenet" else own_bundle(space, name)
    classifier = SelectiveClassifier.load(bundle, device=space.device)
    (stage,) = classifier.bundle.scored_variants(classifier.point)
    test = read_id_set([space.data / name / "test"], classifier.manifest)
    kept = space.work / f"{name}-{classifier.manifest.id}.jsonl"
    if not kept.exists():
        kept.write_text("\n".join(a.model_dump_json() for a in classifier.predict_many(test.paths)))
    answers = list(map(Prediction.model_validate_json, kept.read_text().splitlines()))
    recipe = stage.recipe
    columns = {score: np.array([a.scores[score] for a in answers]) for score in recipe.score_names}
    columns |= {
        "confidence": np.array([answer.confidence for answer in answers]),
        "predicted": np.array([answer.prediction.class_index for answer in answers]),
        "penalty": sum(each.penalty(columns[each.name]) for each in recipe.secondaries),
        "label": test.labels,
    }
    validation = stage.scores.validation | {"label": classifier.rows.labels}
    images = ScoreTable.join([{key: validation[key] for key in columns}, columns])
    served = np.array([answer.chance_right for answer in answers])
    return Task(name, stage, images, len(classifier.rows.labels), served)


def reliability_row(task: Task) -> list[str]:
    right = (task.images["predicted"] == task.images["label"])[task.validation :]
    quarters = reliability(task.served_chance, right)
    return [
        task.name,
        *(f"{points(q.stated)} / {points(q.right)} {interval(q.right)}" for q in quarters),
    ]


def best_threshold(images: ScoreTable, prices: Prices) -> tuple[float, float]:
    """The single threshold that costs least on these very images, and that cost."""
    order = np.argsort(-images["confidence"])
    wrong = (images["predicted"] != images["label"])[order]
    extra = np.append(0, np.cumsum(prices.wrong * wrong - prices.review)) / len(order)
    thresholds = np.append(np.inf, images["confidence"][order])
    return thresholds[extra.argmin()], prices.review + extra.min()


def cost_row(task: Task, ratio: float) -> list[object]:
    prices = Prices(wrong=ratio, review=1)
    by_class, found = Target.of_prices(prices), []
    for fitted_on, judged_on in task.splits():
        accepted = [
            task.decide(fitted_on, judged_on, target).accepted
            for target in (by_class, by_class.model_copy(update={"by_class": False}))
        ]
        accepted.append(judged_on["confidence"] >= best_threshold(fitted_on, prices)[0])
        accepted.append(judged_on["confidence"] >= best_threshold(task.images, prices)[0])
        answers = judged_on["predicted"], judged_on["label"]
        costs = [image_costs(prices, each, *answers).mean() for each in accepted]
        hindsight = best_threshold(judged_on, prices)[1]
        found.append([*costs, hindsight, accepted[0].mean(), accepted[1].mean()])
    *costs, answered, answered_by_one = np.mean(found, axis=0)
    validation, test = map(
        task.images.rows, np.split(np.arange(len(task.images["label"])), [task.validation])
    )
    given = task.decide(validation, test, by_class)
    given_cost = image_costs(prices, given.accepted, given.predicted, test["label"]).mean()
    return [
        *(task.name, ratio, *(f"{cost:.3f}" for cost in costs)),
        f"{costs[0] / costs[-1] - 1:+.1%}",
        f"{given_cost / best_threshold(test, prices)[1] - 1:+.1%}",
        f"{answered:.0%} / {answered_by_one:.0%}",
    ]


def guarantee_row(task: Task) -> list[str]:
    """A rule's true error is not known here, so this is the mean error on the other images."""
    cells = [task.name]
    for by_class in (True, False):
        target = Target(kind="max_error", value=MAX_ERROR, by_class=by_class)
        answered, errors = [], []
        for fitted_on, judged_on in task.splits():
            try:
                accepted = task.decide(fitted_on, judged_on, target).accepted
            except UnreachableTargetError:
                continue
            answered.append(accepted.mean())
            errors.append((judged_on["predicted"] != judged_on["label"])[accepted].mean())
        over = int(np.sum(np.array(errors) > MAX_ERROR))
        cells.append(f"{len(errors)} granted, {over} over; {sum(answered) / SPLITS:.0%} answered")
    return cells


def synthetic_row(name: str, population: Population, images: int) -> list[object]:
    """Here the truth is known: the cost at each ratio, and the error under the guarantee."""
    random, cells = np.random.default_rng(images), [name, images]
    for ratio in RATIOS:
        prices, covered, printed, true = Prices(wrong=ratio, review=1), 0, 0.0, 0.0
        for _ in range(DRAWS):
            point = population.fit(random, images, Target.of_prices(prices))
            cost, truth = point.expected.cost, population.cost(point, prices)
            covered += cost.low <= truth <= cost.high
            printed, true = printed + cost.value, true + truth
        cells.append(f"{covered / DRAWS:.0%}; {printed / true:.2f}")
    errors = population.guaranteed_errors(random, images, MAX_ERROR, DRAWS)
    return [*cells, f"{len(errors)} granted, {np.sum(errors > MAX_ERROR)} over"]


def main() -> None:
    options = arguments(__doc__).parse_args()
    space = Workspace(options.data, options.work, options.device)
    tasks = [load_task(space, name) for name in ("aerial", "fruit", "imagenet")]
    print_table(
        "chance_right on test, by quarter: stated / true (95% interval), in percent",
        ["Task", "Lowest", "Second", "Third", "Highest"],
        map(reliability_row, tasks),
    )
    print_table(
        f"The cost of an image in reviews, as a mean over {SPLITS} splits",
        [
            *(
                "Task",
                "W/R",
                "By class",
                "One threshold",
                "Best on val",
                "Best on all",
                "Best in hindsight",
            ),
            *("Over hindsight", "The same, val to test", "Answered, by class / one"),
        ],
        (cost_row(task, ratio) for task in tasks for ratio in RATIOS),
    )
    print_table(
        f"--max-error {MAX_ERROR:g} in {SPLITS} splits. A refusal counts as nothing answered",
        ["Task", "By class", "One threshold"],
        map(guarantee_row, tasks),
    )
    print_table(
        f"{DRAWS} synthetic draws. Intervals that cover the true cost; printed over true cost",
        ["Population", "Images", *(f"W/R = {r}" for r in RATIOS), f"--max-error {MAX_ERROR:g}"],
        (synthetic_row(*each, images) for each in POPULATIONS.items() for images in (150, 600)),
    )


if __name__ == "__main__":
    main()
