"""The column of a label file that says which images the model was trained on."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal

from sircplus.errors import UsageError

Split = Literal["train", "val", "test"]
Splits = dict[int, Split | None]  # by line number; None where the row does not say

_WORDS: dict[Split, str] = {
    "train": "train(ing|_?val)?",
    "val": "val(id|idate|idation)?|dev|eval(uation)?",
    "test": "(public|private)?_?test(ing)?|h[oe]ld_?out",
}
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", ""), False),
}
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
    ending = r"_?(set|split|data|images?|img|\d+)?"
    return next(
        (s for s, words in _WORDS.items() if re.fullmatch(f"({words}){ending}", word)), None
    )


def read_splits(
    headings: Mapping[int, str], columns: Mapping[int, Mapping[int, str]]
) -> tuple[set[int], Splits]:
    """Which of the columns assign sets, and each row's set. A mark for training prevails."""
    marks: dict[int, Splits] = {}
    flags = set()
    for column, cells in columns.items():
        if named := _named_splits(cells):
            marks[column] = named
        elif flag := _flagged_split(headings[column], cells):
            marks[column] = {n: flag if _FLAGS[c.casefold()] else None for n, c in cells.items()}
            flags.add(flag)
    unmarked: Split | None = "train" if flags and "train" not in flags else None
    lines = next(iter(marks.values()), {})
    found = {line: {splits[line] for splits in marks.values()} for line in lines}
    return set(marks), {n: next((s for s in _WORDS if s in found[n]), unmarked) for n in lines}


def lines_of(wanted: Split, splits: Splits) -> set[int]:
    """The rows of the wanted set, else of the nearest. Without training rows, all of them."""
    present = set(splits.values())
    if "train" not in present or (present == {"train"} and wanted == "test"):
        return set(splits)
    taken = next((split for split in _PREFERRED[wanted] if split in present), None)
    return {line for line, split in splits.items() if split == taken}


def check_hides_no_training(path: Path, heading: str, cells: Collection[str]) -> None:
    """Stop at a column that assigns sets in words or numbers that are not understood."""
    key, values = "_".join(heading.casefold().split()), sorted(set(cells) - {""})
    likely = _LIKELY_HEADINGS.fullmatch(key) and any("train" in v.casefold() for v in values)
    if likely or (_SURE_HEADINGS.fullmatch(key) and len(values) > 1):
        raise UsageError(
            f"{path} may list training images: its column {heading!r} holds "
            f"{', '.join(values[:4])}. Write train, val or test in it; or, if the model trained on "
            "none of these images, remove the column."
        )


def _named_splits(cells: Mapping[int, str]) -> Splits | None:
    """Of a column that names several sets, or holds nothing but their names."""
    named = {cell: split_named(cell) for cell in set(cells.values())}
    several = len(set(named.values()) - {None}) > 1
    if not (several or all(split for cell, split in named.items() if cell)):
        return None
    return {line: named[cell] for line, cell in cells.items()}


def _flagged_split(heading: str, cells: Mapping[int, str]) -> Split | None:
    """The set that a column of true and false marks, under a heading such as `is_valid`."""
    if not all(cell.casefold() in _FLAGS for cell in set(cells.values())):
        return None
    return split_flagged_by(heading)


def split_flagged_by(heading: str) -> Split | None:
    """The set that a heading such as `is_valid` would mark."""
    prefix = r"(?i)^(is|(used[\s_-]?)?(in(?!valid)|for))[\s_-]?"
    return split_named(re.sub(prefix, "", heading))
