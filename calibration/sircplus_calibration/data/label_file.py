"""The images of a label file, each with its label and its set: training, validation or test."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from sircplus.errors import UsageError
from sircplus.names import composed
from sircplus_calibration.data.image_finder import ImageFinder
from sircplus_calibration.data.label_table import (
    TRUE_LABEL,
    Column,
    LabelTable,
    check_only_truth,
    read_table,
)
from sircplus_calibration.data.text import column_headed
from sircplus_calibration.run_log import logger

_LABEL_HEADINGS = (
    *(TRUE_LABEL, "label", "labels", "class"),
    *("class_name", "category", "target", "choice"),
)
_LABEL_STUDIO = ("choice", "annotation_id")  # headings of its exports, which list skipped tasks
_NO_CLASS = "unlabeled"  # Roboflow adds this column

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


def read_label_file(
    path: Path, wanted: Split | None = None, folders: Sequence[Path] = ()
) -> tuple[dict[Path, str | None], list[str]]:
    """Each image's label, and the classes that head one-hot columns.

    The labels are all None if the file lists only images. Of a file that lists several sets, only
    the `wanted` one is read.
    """
    finder = ImageFinder(path.parent, folders)
    table = read_table(path, finder)
    label_columns = _label_columns(path, table)
    one_hot = label_columns if len(label_columns) > 1 else []
    classes = {c: composed(c.heading) for c in one_hot if c.heading.casefold() != _NO_CLASS}
    others = [column for column in table.columns if column not in label_columns]

    labels: dict[Path, str | None] = {}
    cells: dict[Path, str] = {}
    lines = lines_of(path, wanted, table.images, others)
    if len(label_columns) == 1 and any(c.heading in _LABEL_STUDIO for c in table.columns):
        listed, lines = len(lines), [line for line in lines if label_columns[0].cells[line]]
        if skipped := listed - len(lines):
            logger.warning("Leaving out %d task(s) of %s that have no choice.", skipped, path)
    for line in lines:
        cell, place = table.images[line], f"{path}, {table.row_word} {line}"
        image, *alike = finder.find(cell, ids=table.ids) or [finder.as_written(cell)]
        if alike:
            raise UsageError(
                f"{place}: {cell} may be {image} or {alike[0]}. Write its whole path, or give "
                "--images only the folder that is meant."
            )
        if folders and Path(first := cells.setdefault(image, cell)) != Path(cell):
            raise UsageError(
                f"{place}: {cell} and {first} both lead to {image}. Give --images the folder from "
                "which these paths start."
            )
        if one_hot:
            found = [name for column, name in classes.items() if column.is_set(line)]
        else:
            found = [composed(c.cells[line]) for c in label_columns if c.cells[line]]
        if label_columns and not found:
            raise UsageError(f"{place}: {image.name} has no label.")
        one, *more = dict.fromkeys([labels.setdefault(image, next(iter(found), None)), *found])
        if more:
            raise UsageError(
                f"{place}: {image.name} is both {one!r} and {more[0]!r}. Give it one label."
            )
    return labels, list(classes.values())


def _label_columns(path: Path, table: LabelTable) -> list[Column]:
    """The column headed as the labels; else one-hot columns; else the only other one, if any."""
    headings = [column.heading for column in table.columns]
    filled = [column for column in table.columns if column.values]
    if (headed := column_headed(headings, _LABEL_HEADINGS, range(len(headings)))) is not None:
        if table.overflows:
            raise UsageError(
                f"{path} has rows with more cells than its header. Put quotes around labels that "
                "contain the delimiter."
            )
        check_only_truth(path, table.columns[headed], (c for c in filled if not splits_in(c)))
        return [column for column in filled if column is table.columns[headed]]
    rest = [column for column in filled if not splits_in(column)]
    # Among one-hot columns `train` is a class, whereas `is_train` marks a set.
    hot = [c for c in filled if c.heading and (c in rest or split_named(c.heading))]
    if rest and 1 < len(hot) == len({c.heading for c in hot}) and all(c.has_flags for c in hot):
        return hot
    if len(rest) > 1:
        raise UsageError(
            f"{path} has {len(rest)} columns besides the paths. Head the one with the labels "
            "`label`, and put quotes around labels that contain the delimiter. Of one-hot "
            "columns, keep only those, each headed by its class and filled with 0 and 1."
        )
    return rest


def split_named(text: str) -> Split | None:
    """The set that a word such as `Training` or `val2017` stands for."""
    word = re.sub(r"[\s-]+", "_", text.casefold())
    return next((s for s, w in _WORDS.items() if re.fullmatch(f"({w}){_ENDING}", word)), None)


def splits_in(column: Column) -> Splits:
    """Each row's set, if the column names sets or flags one as `is_valid` does. Else empty."""
    named = {cell: split_named(cell) for cell in column.values}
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
    values = sorted(column.values)
    likely = _LIKELY_HEADINGS.fullmatch(key) and any("train" in v.casefold() for v in values)
    flags = values and _FLAG_PREFIX.match(key) and split_named(_FLAG_PREFIX.sub("", key))
    if likely or flags or (_SURE_HEADINGS.fullmatch(key) and len(values) > 1):
        raise UsageError(
            f"{path} may list training images: its column {column.heading!r} holds "
            f"{', '.join(values[:4])}. Write train, val or test in it; or, if the model trained on "
            "none of these images, remove the column."
        )
