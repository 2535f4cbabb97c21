"""Which rows of a label file are for training, validation and test."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from sircplus.errors import UsageError
from sircplus_calibration.data.label_table import Column
from sircplus_calibration.run_log import logger

Split = Literal["train", "val", "test"]
Splits = dict[int, Split | None]  # by line number; None where the row does not say

_WORDS: dict[Split, str] = {
    "train": "train(ing|_?val)?",
    "val": "val(id|idate|idation)?|dev|eval(uation)?",
    "test": "(public|private)?_?test(ing)?|h[oe]ld_?out",
}
_ENDING = r"_?(set|split|data|images?|img|\d+)?"
_FLAG_PREFIX = re.compile(r"(?i)^(is|(used[\s_-]?)?(in(?!valid)|for))[\s_-]?")
# Columns with these headings assign sets whatever they hold; the next ones only sometimes do.
_SURE_HEADINGS = re.compile(r"(\w+_)?(split|partition|k?fold)")
_LIKELY_HEADINGS = re.compile(r"(data_?|sub)?set|phase|stage|usage|mode|type")
_PREFERRED: dict[Split, tuple[Split, ...]] = {
    "train": ("train",),
    "val": ("val", "test"),
    "test": ("test", "val"),
}


def split_named(text: str) -> Split | None:
    """The set that a word such as `Training` or `val2017` stands for."""
    word = re.sub(r"[\s-]+", "_", text.casefold())
    return next((s for s, w in _WORDS.items() if re.fullmatch(f"({w}){_ENDING}", word)), None)


def splits_in(column: Column) -> Splits:
    """Each row's set, if the column names sets or flags one as `is_valid` does. Else empty."""
    named = {cell: split_named(cell) for cell in set(column.cells.values()) - {""}}
    if len(set(named.values()) - {None}) > 1 or (named and all(named.values())):
        return {line: named.get(cell) for line, cell in column.cells.items()}
    if named and (flagged := _flagged_split(column)):
        return {line: flagged if column.is_set(line) else None for line in column.cells}
    return {}


def lines_of(
    path: Path, wanted: Split | None, images: Mapping[int, str], columns: Sequence[Column]
) -> list[int]:
    """The lines of the wanted set, else of the nearest. Without training rows, all of them."""
    marks = {column: splits for column in columns if (splits := splits_in(column))}
    if wanted == "val" and not marks:
        for column in columns:
            _check_hides_no_training(path, column)
    if not (wanted and marks):
        return list(images)
    # Beside `is_valid` or `is_test` alone, the unflagged rows are for training.
    flagged = set(map(_flagged_split, marks)) - {None}
    unmarked: Split | None = "train" if flagged and "train" not in flagged else None
    said = {line: [each[line] for each in marks.values()] for line in images}
    splits = {line: next((s for s in _WORDS if s in said[line]), unmarked) for line in images}

    present = set(splits.values())
    if "train" not in present or (present == {"train"} and wanted == "test"):
        return list(images)
    taken = next((split for split in _PREFERRED[wanted] if split in present), None)
    lines = [line for line in images if splits[line] == taken]
    if wanted == "val":  # an image may be listed in both sets
        trained = {images[line] for line in images if splits[line] == "train"}
        lines = [line for line in lines if images[line] not in trained]
    if not lines:
        raise UsageError(
            f"{path} lists only training images, by its column {next(iter(marks)).heading!r}. "
            "--val needs images that the model never trained on."
        )
    if (count := len(lines)) < len(images):
        logger.info("%s lists several sets. Taking %d of its %d rows.", path, count, len(images))
    return lines


def _flagged_split(column: Column) -> Split | None:
    flagged = split_named(_FLAG_PREFIX.sub("", column.heading))
    return flagged if flagged and column.has_flags else None


def _check_hides_no_training(path: Path, column: Column) -> None:
    """Stop at a column that assigns sets in words or numbers that are not understood."""
    key = "_".join(column.heading.casefold().split())
    values = sorted(set(column.cells.values()) - {""})
    likely = _LIKELY_HEADINGS.fullmatch(key) and any("train" in v.casefold() for v in values)
    if likely or (_SURE_HEADINGS.fullmatch(key) and len(values) > 1):
        raise UsageError(
            f"{path} may list training images: its column {column.heading!r} holds "
            f"{', '.join(values[:4])}. Write train, val or test in it; or, if the model trained on "
            "none of these images, remove the column."
        )
