"""Which validation images are independent evidence: one of each group, and none seen in training.

The threshold's rank, every interval and the guarantee assume independent images. One image of each
group, picked by its hash, is a fair draw of what a new group would show.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.errors import UsageError
from sircplus_calibration.execution.extraction import Features
from sircplus_calibration.fitting.groups import Groups, find_groups
from sircplus_calibration.fitting.training import Training
from sircplus_calibration.run_log import RunLog, name_images

# What is left of a set that was mostly copies. If it was mostly seen in training, a small
# remainder may well be the copies that were missed.
_FEWEST_GROUPS, _FEWEST_UNSEEN = 25, 60
# Images under two classes are often the hard ones, so leaving many out would flatter the model.
_MOST_DISPUTED = 0.05
# A class with a smaller share of the set may well have been shot only once.
_LARGE_CLASS = 1 / 30


@dataclass(frozen=True)
class Independence:
    """Each array follows the rows of the features, but `kept` lists rows in the order of hashes.

    `uniform` says that whole classes look like one scene, so that only exact copies were joined.
    """

    kept: Array
    groups: Array
    trained_on: Array
    disputed: Array
    uniform: bool

    @property
    def findings(self) -> list[str]:
        """Why fewer images count than were given."""
        trained_on, disputed = int(self.trained_on.sum()), int(self.disputed.sum())
        copies = len(self.groups) - trained_on - disputed - len(self.kept)
        causes = {
            "are also in --train, or near-identical to an image there": trained_on,
            "are filed under two classes": disputed,
            "are copies or near-identical shots of another": copies,
        }
        return [f"{count:,} {cause}" for cause, count in causes.items() if count]

    @property
    def summary(self) -> str:
        """For a note, or for the refusal that too few images lead to."""
        return (
            f"Of {len(self.groups):,} validation images, {len(self.kept):,} count: "
            f"{'; '.join(self.findings)}."
        )

    def report(self, paths: Sequence[Path], log: RunLog) -> None:
        """Say what was left out, and stop if the rest cannot stand for the set."""
        disputed = np.flatnonzero(self.disputed)
        in_groups = disputed[np.argsort(self.groups[disputed], kind="stable")]
        name_images("Also filed under another class", [paths[row] for row in in_groups])
        left, unseen = len(self.kept), len(np.unique(self.groups[~self.trained_on]))
        seen = len(np.unique(self.groups[self.trained_on]))
        if left < min(seen, _FEWEST_UNSEEN):
            raise UsageError(
                f"{self.summary} A threshold from images that the model trained on would reject "
                "more than promised. Give --val other scenes: split by video, session or object."
            )
        if len(np.unique(self.groups[disputed])) > max(1, _MOST_DISPUTED * unseen):
            raise UsageError(
                f"{self.summary} The model has one answer for an image: keep each of the files "
                "above under its right class alone."
            )
        if left < min(len(self.groups) / 2, _FEWEST_GROUPS):
            raise UsageError(f"{self.summary} Give --val a few hundred different scenes.")
        if self.findings:
            log.note(self.summary)
        if len(disputed):
            log.warn(
                f"{len(disputed):,} validation images are filed under two classes and were left "
                "out, since sircplus cannot know which is right. Keep each under one."
            )
        if self.uniform:
            log.warn(
                "Within a class, most validation images look nearly the same, and were taken as "
                "separate cases. If they are shots of one scene, the threshold will not hold on "
                "other scenes."
            )


def find_independent(
    features: Features, labels: Array, training: Training | None = None, threads: int = 1
) -> Independence:
    """`labels` has an entry for each row of `features`."""
    digests, first, image = np.unique(features.digests, return_index=True, return_inverse=True)
    sketches = features.sketches[first]
    groups = find_groups(sketches, training.sketches if training else sketches[:0], threads)
    classes = np.where(labels == UNLABELLED, features.predicted, labels)
    if uniform := _are_whole_classes(groups.numbers, classes[first]):
        groups = Groups.apart(len(first))

    numbers = groups.numbers[image]
    seen = groups.shared | np.isin(digests, training.digests if training else ())
    trained_on = np.isin(numbers, groups.numbers[seen])
    # Only certain copies can contradict each other. A doubtful pair may be two similar things.
    copies = groups.certain_numbers[image]
    filed = np.unique(np.stack([copies, labels])[:, labels != UNLABELLED], axis=1)[0]
    disputed = (np.bincount(filed, minlength=len(first)) > 1)[copies] & ~trained_on
    usable = first[~(trained_on | disputed)[first]]
    kept = usable[np.sort(np.unique(numbers[usable], return_index=True)[1])]
    return Independence(kept, numbers, trained_on, disputed, uniform)


def _are_whole_classes(numbers: Array, classes: Array) -> bool:
    """Whether most images are in a group that holds most of a large class."""
    (_, of_class), sizes = np.unique(np.stack([numbers, classes]), axis=1, return_counts=True)
    totals = np.bincount(classes)[of_class]
    whole = (sizes > np.maximum(1, totals / 2)) & (totals > _LARGE_CLASS * len(classes))
    return bool(sizes[whole].sum() > len(classes) / 2)
