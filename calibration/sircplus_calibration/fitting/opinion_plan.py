"""`--second-opinion`: its encoder, the images of its bank, and the encoder's pass over them."""

import os
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from sircplus.arrays import Array
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.errors import UsageError
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.encoders import Automatic, load_encoder
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.fitting.opinion import Encoded
from sircplus_calibration.fitting.opinion_head import OUTLIER, Embedded, OpinionHead
from sircplus_calibration.fitting.study import Graph, Study, validate
from sircplus_calibration.graph.network import Network
from sircplus_calibration.graph.probes import probe_pixels
from sircplus_calibration.inputs import Images, Inputs
from sircplus_calibration.run_log import RunLog

AUTOMATIC = Automatic("--second-opinion", "vit_small_patch14_dinov2.lvd142m", 126)
# Every request is compared with each row, and fitting takes the cube of their number.
MAX_BANK = 4096
_FEWEST_A_CLASS = 5


@dataclass(frozen=True)
class OpinionPlan:
    """`view` gives the encoder's pixels. Without `train`, unreserved rows of --val are the bank."""

    network: Network
    view: Preprocessing
    train: Images | None

    @property
    def probes(self) -> Array:
        """In the encoder's size."""
        return probe_pixels(self.view)

    def looking(self, extraction: Extraction) -> Extraction:
        """The extraction that gives the encoder its own view of each file."""
        return replace(extraction, second_view=self.view)


def plan_opinion(spec: str, inputs: Inputs, log: RunLog) -> OpinionPlan | None:
    """None, with a warning and before any download, if the classes have too few images."""
    train, val, classes = inputs.train, inputs.val.labels, inputs.main.class_count
    val = val[val != UNLABELLED]
    if train and (train.labels != UNLABELLED).any():
        train = bank_images(train)
        banked = train.labels
    elif len(val):
        train, banked = None, val[::2][evenly_by_class(val[::2])]
    else:
        raise UsageError(
            "--second-opinion learns the classes from labelled images. Give --train or --val a "
            "folder for each class, or a CSV of path and label."
        )
    typical = np.median(np.bincount(banked, minlength=classes)[banked])
    if typical < _FEWEST_A_CLASS or len(np.unique(banked)) < 2:
        log.warn(
            f"The second opinion was dropped. It needs {_FEWEST_A_CLASS} images each of two "
            f"classes or more, and a typical class has {typical:g} among the {len(banked):,} "
            "that its bank can take."
        )
        return None
    with log.step("Loading the second opinion's encoder"):
        encoder = load_encoder(spec, AUTOMATIC)
        return OpinionPlan(encoder.network(), encoder.framed_like(inputs.preprocessing), train)


def evenly_by_class(labels: Array, limit: int = MAX_BANK) -> Array:
    """The places of up to `limit` labelled rows: a small class whole, a large one's first."""
    classes, counts = np.unique(labels[labels != UNLABELLED], return_counts=True)
    most = max((n for n in range(1, limit + 1) if np.minimum(counts, n).sum() <= limit), default=1)
    chosen = [np.flatnonzero(labels == label)[:most] for label in classes]
    return np.sort(np.concatenate(chosen))[:limit]


def bank_images(train: Images, limit: int = MAX_BANK) -> Images:
    """Evenly by class, if there are labels. Drawn by name, so that more images change few."""
    lots = [zlib.crc32(os.fsencode(path.name)) for path in train.paths]
    order, labelled = np.argsort(lots, kind="stable"), (train.labels != UNLABELLED).any()
    drawn = order[evenly_by_class(train.labels[order], limit)] if labelled else order[:limit]
    chosen = np.sort(drawn)
    return Images([train.paths[at] for at in chosen], train.labels[chosen])


def encode(
    study: Study, plan: OpinionPlan, graph: Graph, outliers: list[Path], extraction: Extraction
) -> Encoded:
    """Run the encoder in one precision on every image that a variant stores, and fit its head."""
    looking, split, title = plan.looking(extraction), study.split, graph.title
    validation = validate(study, graph, looking)
    examples = looking.collect(graph.content, outliers, f"{title}: outliers") if outliers else None
    if validation is None or len(examples or ()) < len(outliers):
        raise UsageError(f"{title} gives NaN or infinite outputs.")

    def of_pixels(pixels: Array, name: str) -> Embedded:
        return Embedded.of(looking.of_pixels(graph.content, pixels, f"{title}: {name}"))

    sets = {"validation": Embedded.of(validation), "probes": of_pixels(plan.probes, "probes")}
    sets["outliers"] = sets["probes"][:0]
    if plan.train:
        training = looking.collect(graph.content, plan.train.paths, f"{title}: training")
        bank, labels = Embedded.of(training), plan.train.labels[training.positions]
    else:
        chosen = evenly_by_class(np.where(split.reserved, UNLABELLED, split.labels))
        bank, labels = sets["validation"][chosen], split.labels[chosen]
    if examples:
        sets["outliers"] = sets["unknown"] = Embedded.of(examples)
        bank, labels = bank + sets["unknown"], np.append(labels, np.full(len(examples), OUTLIER))
    if study.synthetic:
        sets["outliers"] = of_pixels(
            in_view(study.synthetic.pixels, plan.view), "synthetic outliers"
        )
    with extraction.log.step(f"{title}: fitting"):
        head = OpinionHead.fit(bank, labels, study.inputs.main.class_count)
    return Encoded(graph.precision, graph.content, graph.milliseconds, head, sets)


def in_view(pixels: Array, view: Preprocessing) -> Array:
    """For the encoder, from the main model's pixels, which are cropped already."""
    whole = view.model_copy(update={"fit": "squash", "resize": view.size})
    pictures = (Image.fromarray(p[..., 0] if p.shape[2] == 1 else p) for p in pixels)
    return np.stack(list(map(whole.apply, pictures)))
