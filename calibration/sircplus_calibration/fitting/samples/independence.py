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
from sircplus_calibration.fitting.members.training import Seen, agreed_classes
from sircplus_calibration.fitting.samples.near_copies import Groups, find_groups
from sircplus_calibration.run_log import RunLog, name_images

# What is left of a set that was mostly copies. If it was mostly seen in training, a small
# remainder may well be the copies that were missed.
_FEWEST_GROUPS, _FEWEST_UNSEEN = 25, 60
# Images under two classes are often the hard ones, so leaving many out would flatter the model.
_MOST_DISPUTED = 0.05
# A class with a smaller share of the set may well have been shot only once.
_LARGE_CLASS = 1 / 30
# Without most of a class of this share, the images that training never saw are another mix.
_MAIN_CLASS = 0.2
# Of a class's right answers. Where sketches cannot see a defect, chance gives a half or more.
_TOLD_APART, _FEWEST_TOLD_APART = 0.1, 4
_MANY_ALIKE = 0.05
_WAY_OUT = (
    "If the images show separate things that only look alike, as under a fixed camera, add "
    "--independent-images."
)


@dataclass(frozen=True)
class Independence:
    """Each array follows the rows of the features, but `kept` lists rows in the order of hashes.

    `uniform` says that the images look like a fixed camera's, so only exact copies were joined.
    `alike` says that many images were judged by a likeness, and not as exact copies.
    """

    kept: Array
    groups: Array
    trained_on: Array
    disputed: Array
    classes: Array
    uniform: bool
    alike: bool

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

    def explained(self, *advice: str) -> str:
        """For a note, or for the refusal that too few images lead to."""
        counts = f"Of {len(self.groups):,} validation images, {len(self.kept):,} count:"
        way_out = [_WAY_OUT] if self.alike else []
        return " ".join([counts, f"{'; '.join(self.findings)}.", *advice, *way_out])

    def report(self, paths: Sequence[Path], log: RunLog) -> None:
        """Say what was left out, and stop if the rest cannot stand for the set."""
        disputed = np.flatnonzero(self.disputed)
        in_groups = disputed[np.argsort(self.groups[disputed], kind="stable")]
        name_images("Also filed under another class", [paths[row] for row in in_groups])
        left, unseen = len(self.kept), len(np.unique(self.groups[~self.trained_on]))
        seen = len(np.unique(self.groups[self.trained_on]))
        if left < min(seen, _FEWEST_UNSEEN) or self._lost_a_class():
            raise UsageError(
                self.explained(
                    "A threshold from images that the model trained on would reject more than "
                    "promised.",
                    "Give --val other scenes: split by video, session or object.",
                )
            )
        if len(np.unique(self.groups[disputed])) > max(1, _MOST_DISPUTED * unseen):
            advice = "Keep each of the files above under its right class alone."
            raise UsageError(self.explained("The model has one answer for an image.", advice))
        if left < min(len(self.groups) / 2, _FEWEST_GROUPS):
            raise UsageError(self.explained("Give --val a few hundred different scenes."))
        if self.findings:
            log.note(self.explained())
        if len(disputed):
            log.warn(
                f"{len(disputed):,} validation images are filed under two classes and were left "
                "out, since sircplus cannot know which is right. Keep each under one."
            )
        if self.uniform:
            log.warn(
                "Many validation images look nearly the same, as under a fixed camera, and were "
                "taken as separate things. If they are, --independent-images says so. If they are "
                "repeated shots, the threshold will not hold on new things."
            )

    def _lost_a_class(self) -> bool:
        """Whether a main class has under half its share once training's images are left out."""
        unseen = ~self.trained_on
        shares = np.bincount(self.classes) / len(self.classes)
        halved = np.bincount(self.classes, unseen) < shares * unseen.sum() / 2
        return self.alike and bool((halved & (shares > _MAIN_CLASS)).any())


def find_independent(
    features: Features,
    labels: Array,
    training: Seen | None = None,
    threads: int = 1,
    *,
    exact_only: bool = False,
) -> Independence:
    """Group the near copies, and choose the images that count. `labels` follow `features`."""
    digests, first, image = np.unique(features.digests, return_index=True, return_inverse=True)
    classes = np.where(labels == UNLABELLED, features.predicted, labels)
    groups, uniform = Groups.apart(len(first)), False
    if not exact_only:
        sketches = features.sketches[first]
        found = find_groups(sketches, training.sketches if training else sketches[:0], threads)
        agreed = agreed_classes(features.predicted, labels)[first]
        uniform = _are_told_apart(found.twins, agreed, training) or _are_whole_classes(
            found.numbers, classes[first]
        )
        groups = groups if uniform else found

    numbers = groups.numbers[image]
    seen = groups.shared | np.isin(digests, training.digests if training else ())
    trained_on = np.isin(numbers, groups.numbers[seen])
    # Only certain copies can contradict each other. A doubtful pair may be two similar things.
    disputed = _disputed(groups.certain_numbers[image], features.predicted, labels) & ~trained_on
    usable = first[~(trained_on | disputed)[first]]
    kept = usable[np.sort(np.unique(numbers[usable], return_index=True)[1])]
    alike = bool(groups.accompanied.mean() > _MANY_ALIKE)
    return Independence(kept, numbers, trained_on, disputed, classes, uniform, alike)


def _disputed(copies: Array, predicted: Array, labels: Array) -> Array:
    """Copies under two labels, unless the model mostly gets both right: then they do differ."""
    known = labels != UNLABELLED
    (group, _), cell = np.unique(np.stack([copies, labels])[:, known], axis=1, return_inverse=True)
    confirmed = np.bincount(cell, (predicted == labels)[known]) > np.bincount(cell) / 2
    filed, told = (np.bincount(each, minlength=len(copies)) for each in (group, group[confirmed]))
    disputed: Array = ((filed > 1) & (told < 2))[copies]
    return disputed


def _are_told_apart(twins: Array, agreed: Array, training: Seen | None) -> bool:
    """Whether the model often gives an image and its twin different classes, rightly.

    The sketches then miss what matters, and their groups are a fixed camera's views.
    """
    theirs = (np.append(agreed, training.classes) if training else agreed)[twins]
    right = agreed != UNLABELLED
    told = np.bincount(agreed[right], ((theirs != agreed) & (theirs != UNLABELLED))[right])
    needed = np.maximum(_FEWEST_TOLD_APART, _TOLD_APART * np.bincount(agreed[right]))
    return bool((told >= needed).any())


def _are_whole_classes(numbers: Array, classes: Array) -> bool:
    """Whether most images are in a group that holds most of a large class."""
    (_, of_class), sizes = np.unique(np.stack([numbers, classes]), axis=1, return_counts=True)
    totals = np.bincount(classes)[of_class]
    whole = (sizes > np.maximum(1, totals / 2)) & (totals > _LARGE_CLASS * len(classes))
    return bool(sizes[whole].sum() > len(classes) / 2)
