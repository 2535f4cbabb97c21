"""The tuned recipe and `--outliers` against the paper recipe and other detectors, in fp32.

Everything is fitted on `train`, `val` and `outliers`, and judged on `test` and `ood`. A seed picks
which half of `val` tunes the recipe, and with it the synthetic outliers.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.fruit_model import train_fruit_model
from benchmarks.other_detectors import fit_detectors
from benchmarks.workspace import arguments, print_table
from sircplus.arrays import Array
from sircplus.process import claim_process
from sircplus.statistics import Statistics
from sircplus_calibration.data.datasets import read_dataset, read_named_sets
from sircplus_calibration.evaluation.bootstrap import resampled_counts
from sircplus_calibration.evaluation.metrics import Costs, Sweep
from sircplus_calibration.execution.cache import FeatureCache
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.execution.workers import Workers, open_workers
from sircplus_calibration.fitting.known_outliers import left_out
from sircplus_calibration.fitting.recipe_choice import RecipeChooser, RecipeInputs
from sircplus_calibration.fitting.scoring import Scorer
from sircplus_calibration.fitting.statistics import Examples, StatisticsFit
from sircplus_calibration.fitting.sums import TrainingSums
from sircplus_calibration.fitting.synthetic import Synthetic, synthesize
from sircplus_calibration.fitting.thresholds import share_threshold
from sircplus_calibration.fitting.variant import SAMPLE_IMAGES
from sircplus_calibration.inputs import load_inputs
from sircplus_calibration.options import CalibrateOptions
from sircplus_calibration.run_log import RunLog

IMAGENET_MODELS = ("resnet50.tv_in1k", "resnet50.a1_in1k", "densenet121.tv_in1k")
PAPER, TUNED, TAUGHT, LEFT_OUT = (
    "Paper recipe",
    "Tuned",
    "Tuned, `--outliers`",
    "The same, kind left out",
)
SINGLE_SCORES = {"MSP": "msp", "GEN+Residual": "gen_residual", "ViM": "vim"}
_DRAWS = 500


@dataclass(frozen=True)
class Run:
    """One method's confidences on `val`, and on `test` followed by the OOD sets."""

    method: str
    validation: Array
    judged: Array
    only_set: int | None = None


class Task:
    def __init__(self, model: object, folder: Path, work: Path, workers: Workers) -> None:
        self._options = CalibrateOptions(val=[folder / "val"], train=[folder / "train"], out=work)
        self._inputs = inputs = load_inputs(model, self._options, RunLog())
        self._extraction = Extraction(
            inputs.preprocessing, workers, RunLog(), FeatureCache(work / "features")
        )
        self._backend, self._folder = workers.backend, folder
        test, ood = read_dataset(folder / "test"), read_named_sets(folder / "ood")
        self._known = {
            name: self._run(paths) for name, paths in read_named_sets(folder / "outliers").items()
        }
        self._train, self._val = self._run(inputs.train.paths), self._run(inputs.val.paths)
        self._judged = Features.join([self._run(paths) for paths in (test.paths, *ood.values())])
        self._set_names = list(ood)
        self._sets = np.repeat(np.arange(1 + len(ood)), [len(test.paths), *map(len, ood.values())])
        labels = np.append(inputs.classes.indices(test), np.full((self._sets > 0).sum(), -1))
        self._correct = self._judged.predicted == labels
        self._val_correct = self._val.predicted == inputs.val.labels
        self._sums = TrainingSums(*inputs.main.head["weight"].shape)
        self._sums.add(self._train.digests, *self._train.outputs, inputs.train.labels)
        self._shared = StatisticsFit(self._sums.finish(), inputs.main.head).statistics
        self._parameters = self._options.parameters(len(self._train), inputs.main.class_count)
        self._counts = np.vstack([np.ones(len(labels)), resampled_counts(self._sets, _DRAWS)])

    def baselines(self) -> Iterator[Run]:
        scorer = Scorer(self._shared, self._parameters, self._backend)
        tables = [
            scorer.table(rows.outputs, SINGLE_SCORES.values()) for rows in (self._val, self._judged)
        ]
        for method, name in SINGLE_SCORES.items():
            yield Run(method, *(table[name] for table in tables))

        inputs, dimension = self._inputs, len(self._shared["subspace"]["axes"])
        detectors = fit_detectors(
            inputs.main.head,
            self._train,
            inputs.train.labels,
            self._parameters.neighbours,
            dimension,
        )
        known = Features.join(list(self._known.values()))

        def known_accepted(name: str) -> float:
            threshold = share_threshold(detectors[name](self._val)[self._val_correct], 0.95)
            return float((detectors[name](known) >= threshold).mean())

        self.best_detector = min(detectors, key=known_accepted)
        yield Run(
            "Best of pytorch-ood", *map(detectors[self.best_detector], (self._val, self._judged))
        )

    def recipes(self, seed: int) -> Iterator[Run]:
        half = np.random.default_rng(seed).permutation(len(self._val))[::2]
        paths = [self._inputs.val.paths[index] for index in half[:SAMPLE_IMAGES]]
        synthetic = synthesize(self._extraction.pixels(paths))
        made = self._extraction.of_pixels(self._inputs.main.graph, synthetic.pixels, "")
        setting = (half, synthetic, made)
        yield Run(PAPER, *self._fit("paper", [], *setting))
        yield Run(TUNED, *self._fit("tuned", [], *setting))
        yield Run(TAUGHT, *self._fit("tuned", list(self._known), *setting))
        for number, kind in enumerate(self._set_names, start=1):
            if others := [name for name in self._known if name != kind]:
                yield Run(LEFT_OUT, *self._fit("tuned", others, *setting), only_set=number)

    def figures(self, run: Run) -> Array:
        """FPR@95, Risk@95, AUROC of mistakes and recall: measured, then in each bootstrap draw."""
        used = np.isin(self._sets, (0, run.only_set)) if run.only_set else self._sets >= 0
        curve = Sweep(run.judged[used], self._correct[used], self._sets[used]).curve(
            self._counts[:, used]
        )
        threshold = share_threshold(run.validation[self._val_correct], 0.95)
        recall = np.full(len(self._counts), (run.judged[self._correct] >= threshold).mean())
        risk = curve.risk_at_95(Costs(0.5, 0.5))
        return 100 * np.array([curve.fpr_at_95(curve.ood), risk, curve.auroc(curve.wrong), recall])

    def _fit(
        self, recipe: str, kinds: list[str], half: Array, synthetic: Synthetic, made: Features
    ) -> list[Array]:
        known = Features.join([self._known[kind] for kind in kinds]) if kinds else None
        changes = {"recipe": recipe, "outliers": self._folder / "outliers" if kinds else None}
        chooser = RecipeChooser(self._options.model_copy(update=changes), RunLog(), is_main=False)
        examples = Examples(synthetic.by_kind(made.features), known and known.features)
        own = StatisticsFit(self._sums, self._inputs.main.head, examples).statistics
        statistics = Statistics(
            lambda g: (own if g in ("synthetic", "known") else self._shared).load(g)
        )
        scorer = Scorer(statistics, self._parameters, self._backend)
        validation, judged, outliers = (
            scorer.table(rows.outputs, chooser.score_names)
            for rows in (self._val, self._judged, made)
        )
        taught = known and left_out(scorer.table(known.outputs, chooser.score_names), own["known"])
        correct = self._val_correct[half]
        fitted = chooser.fit(
            RecipeInputs(
                validation.rows(half),
                correct,
                self._parameters,
                outliers,
                synthetic.kinds,
                taught,
                (),
            )
        )
        return [fitted.apply(table)["confidence"] for table in (validation, judged)]

    def _run(self, paths: list[Path]) -> Features:
        return self._extraction.collect(self._inputs.main.graph, paths, "")


def interval(draws: Array, digits: int = 1) -> str:
    low, high = np.quantile(draws[1:], [0.025, 0.975])
    return f"{draws[0]:.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    claim_process()
    models = {name: (f"timm:{name}", "imagenet") for name in IMAGENET_MODELS}
    models["fruit"] = (train_fruit_model(given.data / "fruit/train"), "fruit")
    # For each method and task, the figures of each seed.
    runs: dict[str, dict[str, list[Array]]] = defaultdict(lambda: defaultdict(list))
    with open_workers(given.device) as workers:
        for name, (model, folder) in models.items():
            task = Task(model, given.data / folder, given.work, workers)
            for run in (
                *task.baselines(),
                *(r for s in range(given.seeds) for r in task.recipes(s)),
            ):
                runs[run.method][name].append(task.figures(run))
            print(
                f"{name}: the best of pytorch-ood on `outliers` is {task.best_detector}", flush=True
            )

    means = {
        m: {t: np.mean(seeds, axis=0) for t, seeds in tasks.items()} for m, tasks in runs.items()
    }
    rows = []
    for method, tasks in means.items():
        cells = {t: f"{interval(f[0])} / {f[1, 0]:.1f} / {f[2, 0]:.1f}" for t, f in tasks.items()}
        ratio = np.mean([figures[0] / means[PAPER][t][0] for t, figures in tasks.items()], axis=0)
        rows.append([method, *(cells.get(name, "") for name in models), interval(ratio, 2)])
    title = "OOD FPR@95 (95% interval) / Risk@95 / AUROC of mistakes, in %"
    print_table(title, ["Method", *models, "FPR of the paper's"], rows)
    for method in (PAPER, TUNED, TAUGHT):
        recalls = [figures[3, 0] for seeds in runs[method].values() for figures in seeds]
        print(f"{method}: recall on test from {min(recalls):.1f}% to {max(recalls):.1f}%")
    worst = max(
        t[1, 0] - p[1, 0]
        for n in models
        for t, p in zip(runs[TUNED][n], runs[PAPER][n], strict=True)
    )
    print(f"Tuned less paper Risk@95, at worst over tasks and seeds: {worst:+.1f}")


if __name__ == "__main__":
    main()
