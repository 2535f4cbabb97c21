"""A CSV of image paths and labels. The columns are known by their content, not their position."""

import os
import unicodedata
from collections import Counter
from itertools import islice
from pathlib import Path

from sircplus.errors import UsageError
from sircplus.images.files import has_image_suffix
from sircplus_calibration.data.split_column import (
    Split,
    check_hides_no_training,
    lines_of,
    read_splits,
)
from sircplus_calibration.data.text import (
    DELIMITERS,
    column_headed,
    composed,
    read_text,
    split_rows,
    unclosed_quote,
)
from sircplus_calibration.run_log import logger

_LABEL_HEADERS = ("label", "labels", "class", "class_name", "category", "target", "y")
_ROWS_TO_SNIFF = 200
_LONGEST_TO_SNIFF = 10_000

Rows = dict[int, list[str]]


def read_label_file(path: Path, wanted: Split | None = None) -> dict[Path, str | None]:
    """Each listed image with its label; all None if the file lists only paths.

    Of a file that lists several sets, only the `wanted` one is read.
    """
    folder, text = path.parent, read_text(path)
    delimiter, path_column = _find_paths(path, text)
    rows = split_rows(path, text, delimiter)

    def names_image(row: list[str]) -> bool:
        cell = _cell(row, path_column)
        return bool(cell) and (has_image_suffix(cell) or _is_file(_locate(folder, cell)))

    for line, row in rows.items():
        inner = [part for cell in row for part in cell.split("\n")[1:]]
        if any(names_image([c.strip(' "') for c in part.split(delimiter)]) for part in inner):
            raise unclosed_quote(path, line)
    listed = {line: row for line, row in rows.items() if names_image(row)}
    first = min(listed, default=0)
    header = next((row for line, row in reversed(rows.items()) if line < first), [])
    label_column, others = _read_columns(path, header, listed, path_column, wanted)
    body = {n: row for n, row in rows.items() if n >= first and row != header and n not in others}

    labels: dict[Path, str | None] = {}
    for line, row in body.items():
        if not _cell(row, path_column):
            continue
        image = _locate(folder, _cell(row, path_column))
        label = None if label_column is None else composed(_cell(row, label_column))
        if label == "":
            if not names_image(row):
                continue  # a footer or a comment
            raise UsageError(f"{path}, line {line}: {image.name} has no label.")
        if labels.setdefault(image, label) != label:
            raise UsageError(
                f"{path}, line {line}: {image.name} is both {labels[image]!r} and {label!r}."
            )
    return labels


def _find_paths(path: Path, text: str) -> tuple[str, int]:
    """The delimiter and the column with which most cells name real files."""
    head = islice(filter(None, text.split("\n")), _ROWS_TO_SNIFF)
    hits = Counter(
        (delimiter, column)
        for line in head
        for delimiter in DELIMITERS + " "
        for row in split_rows(path, line[:_LONGEST_TO_SNIFF], delimiter).values()
        for column, cell in enumerate(row)
        if cell and _is_file(_locate(path.parent, cell))
    )
    if not hits:
        raise UsageError(
            f"No row of {path} names an image file that exists. Each row needs a path and a "
            f"label, and the path is absolute or starts from {path.parent.resolve()}."
        )
    return hits.most_common(1)[0][0]


def _read_columns(
    path: Path, header: list[str], rows: Rows, paths: int, wanted: Split | None
) -> tuple[int | None, set[int]]:
    """The column of the labels, and the lines that belong to other sets than the wanted one."""
    filled = {column for row in rows.values() for column, cell in enumerate(row) if cell} - {paths}
    cells = {
        column: {line: _cell(row, column) for line, row in rows.items()}
        for column in sorted(filled - {column_headed(header, _LABEL_HEADERS, filled)})
    }
    headings = {column: _cell(header, column) for column in cells}
    split_columns, splits = read_splits(headings, cells)
    labels = _find_labels(path, header, filled - split_columns)
    if wanted == "val" and not splits:
        for column in sorted(cells.keys() - {labels}):
            check_hides_no_training(path, headings[column], cells[column].values())
    if wanted is None or not splits:
        return labels, set()
    lines = lines_of(wanted, splits)
    if wanted == "val":  # an image may be listed in both sets
        trained = {rows[line][paths] for line, split in splits.items() if split == "train"}
        lines = {line for line in lines if rows[line][paths] not in trained}
    if not lines:
        raise UsageError(
            f"{path} lists only training images, by its column {headings[min(split_columns)]!r}. "
            "--val needs images that the model never trained on."
        )
    if len(lines) < len(rows):
        logger.info("%s lists several sets. Taking %d of its %d rows.", path, len(lines), len(rows))
    return labels, rows.keys() - lines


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
            "`label`, and put quotes around labels that contain the delimiter."
        )
    return filled.pop() if filled else None


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on a name that is too long)


def _locate(folder: Path, cell: str) -> Path:
    name = cell.replace("\\", "/")
    if name.isascii():
        return folder / name
    spellings = [folder / unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
    return next(filter(_is_file, spellings), folder / name)
