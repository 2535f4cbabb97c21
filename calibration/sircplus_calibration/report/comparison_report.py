"""The report of a comparison of two bundles."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath

from sircplus.arrays import Array
from sircplus_calibration.evaluation import differences_text as text
from sircplus_calibration.evaluation.differences import BundleComparison, Kind
from sircplus_calibration.report.page import fill, thumbnail


def comparison_report(found: BundleComparison, pictures: Mapping[Kind, Sequence[Array]]) -> str:
    """`pictures` are the new network's input for the first flips of each kind."""
    groups = text.flip_groups(found)
    galleries = {
        title: [
            (flip, PurePath(flip.path or flip.set).name, thumbnail(pixels))
            for flip, pixels in zip(flips, pictures[flips[0].kind], strict=False)
        ]
        for title, flips in groups.items()
    }
    return fill("comparison.html", found=found, groups=groups, galleries=galleries, text=text)
