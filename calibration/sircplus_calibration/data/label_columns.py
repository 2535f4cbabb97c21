"""Which columns of a label file hold the labels, and which of its rows are wanted."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from sircplus.errors import UsageError
from sircplus_calibration.data.split_column import (
    Split,
    check_hides_no_training,
    lines_of,
    read_splits,
    split_flagged_by,
    split_named,
)
from sircplus_calibration.data.text import Rows, cell_at, column_headed, composed
from sircplus_calibration.run_log import logger

_LABEL_HEADERS = ("label", "labels", "class", "class_name", "category", "target", "choice", "y")
_BITS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_NO_CLASS = "unlabeled"  # Roboflow adds this column


@dataclass(frozen=True)
class Columns:
    """`labels` gives those of a row. `classes` are the headings of one-hot columns, in order."""

    labels: Callable[[list[str]], list[str]] | None
    other_sets: set[int]
    classes: list[str] = field(default_factory=list)


def read_columns(
    path: Path, header: list[str], rows: Rows, paths: int, wanted: Split | None
) -> Columns:
    """`rows` are those that name an image, in the column `paths`."""
    filled = {column for row in rows.values() for column, cell in enumerate(row) if cell} - {paths}
    hot = _one_hot(header, rows, filled)
    cells = {
        column: {line: cell_at(row, column) for line, row in rows.items()}
        for column in sorted(filled - {*hot, column_headed(header, _LABEL_HEADERS, filled)})
    }
    headings = {column: cell_at(header, column) for column in cells}
    split_columns, splits = read_splits(headings, cells)
    labels = None if hot else _find_labels(path, header, filled - split_columns)
    if wanted == "val" and not splits:
        for column in sorted(cells.keys() - {labels}):
            check_hides_no_training(path, headings[column], cells[column].values())
    lines = lines_of(wanted, splits) if wanted and splits else set(rows)
    if wanted == "val":  # an image may be listed in both sets
        trained = {rows[line][paths] for line, split in splits.items() if split == "train"}
        lines = {line for line in lines if rows[line][paths] not in trained}
    if splits and not lines:
        raise UsageError(
            f"{path} lists only training images, by its column {headings[min(split_columns)]!r}. "
            "--val needs images that the model never trained on."
        )
    if len(lines) < len(rows):
        logger.info("%s lists several sets. Taking %d of its %d rows.", path, len(lines), len(rows))
    classes = {column: name for column, name in hot.items() if name.casefold() != _NO_CLASS}

    def labels_of(row: list[str]) -> list[str]:
        if labels is not None:
            return [composed(cell)] if (cell := cell_at(row, labels)) else []
        return [name for column, name in classes.items() if _is_set(row, column)]

    labelled = hot or labels is not None
    return Columns(labels_of if labelled else None, rows.keys() - lines, list(classes.values()))


def _one_hot(header: list[str], rows: Rows, filled: set[int]) -> dict[int, str]:
    """The columns of 0 and 1 with their headings, if nothing else could be the labels."""
    values = {c: {cell_at(row, c).casefold() for row in rows.values()} for c in sorted(filled)}
    headings = {column: composed(name) for column in values if (name := cell_at(header, column))}
    binary = [column for column in headings if values[column] <= {"", *_BITS}]
    rest = [c for c in headings if c not in binary and not all(map(split_named, values[c]))]
    # Y is also a letter, and so a class among letters.
    headed = column_headed(header, _LABEL_HEADERS[: -1 if len(binary) > 2 else None], filled)
    classes = [column for column in binary if not split_flagged_by(headings[column])]
    if rest or headed is not None or not classes or len(set(headings.values())) < len(headings):
        return {}
    if not all(any(_is_set(row, column) for column in classes) for row in rows.values()):
        # `train` and `valid` are classes too, if their rows have no other.
        also = [column for column in binary if headings[column].casefold() in ("train", "valid")]
        classes = sorted(classes + also) if _exclusive(rows, classes + also) else classes
    return {column: headings[column] for column in classes} if len(classes) > 1 else {}


def _exclusive(rows: Rows, columns: list[int]) -> bool:
    return all(sum(_is_set(row, column) for column in columns) == 1 for row in rows.values())


def _is_set(row: list[str], column: int) -> bool:
    return _BITS.get(cell_at(row, column).casefold(), False)


def _find_labels(path: Path, header: list[str], filled: set[int]) -> int | None:
    if (column := column_headed(header, _LABEL_HEADERS, filled)) is not None:
        if max(filled) >= len(header):
            raise UsageError(
                f"{path} has rows with more cells than its header. Put quotes around labels that "
                "contain the delimiter."
            )
        return column
    if len(filled) > 1:
        raise UsageError(
            f"{path} has {len(filled)} columns besides the paths. Head the one with the labels "
            "`label`, and put quotes around labels that contain the delimiter. Of one-hot "
            "columns, keep only those, each headed by its class and filled with 0 and 1."
        )
    return filled.pop() if filled else None
