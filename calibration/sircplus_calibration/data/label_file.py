"""A CSV of image paths and labels. The columns are known by their content, not their position."""

import os
import unicodedata
from collections import Counter
from itertools import islice
from pathlib import Path

from sircplus.errors import UsageError
from sircplus.images.files import has_image_suffix
from sircplus_calibration.data.text import (
    DELIMITERS,
    column_headed,
    composed,
    read_text,
    split_rows,
)

_LABEL_HEADERS = ("label", "labels", "class", "class_name", "category", "target", "y")
_SPLIT_HEADERS = ("split", "set", "subset", "data_set", "dataset", "partition", "phase", "usage")
_ROWS_TO_SNIFF = 200

Rows = dict[int, list[str]]


def read_label_file(path: Path) -> dict[Path, str | None]:
    """Each listed image with its label; all None if the file lists only paths."""
    folder = path.parent
    rows, path_column = _find_paths(path, read_text(path))

    def names_image(row: list[str]) -> bool:
        cell = _cell(row, path_column)
        return bool(cell) and (has_image_suffix(cell) or _is_file(_locate(folder, cell)))

    first = next(line for line, row in rows.items() if names_image(row))
    header = next((row for line, row in reversed(rows.items()) if line < first), [])
    body = {line: row for line, row in rows.items() if line >= first and row != header}
    sample = [row for row in body.values() if names_image(row)]
    _check_one_split(path, header, sample)
    label_column = _find_labels(path, header, sample, path_column)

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


def _find_paths(path: Path, text: str) -> tuple[Rows, int]:
    """The rows under the delimiter, and the column, with which most cells name real files."""
    head = "\n".join(islice(filter(None, text.splitlines()), _ROWS_TO_SNIFF))
    hits = Counter(
        (delimiter, column)
        for delimiter in DELIMITERS + " "
        for row in split_rows(head, delimiter).values()
        for column, cell in enumerate(row)
        if cell and _is_file(_locate(path.parent, cell))
    )
    if not hits:
        raise UsageError(
            f"No row of {path} names an image file that exists. Each row needs a path and a "
            f"label, and the path is absolute or starts from {path.parent.resolve()}."
        )
    delimiter, column = hits.most_common(1)[0][0]
    return split_rows(text, delimiter), column


def _find_labels(path: Path, header: list[str], rows: list[list[str]], paths: int) -> int | None:
    filled = {column for row in rows for column, cell in enumerate(row) if cell} - {paths}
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


def _check_one_split(path: Path, header: list[str], rows: list[list[str]]) -> None:
    """Training images among the validation images would spoil the threshold."""
    column = column_headed(header, _SPLIT_HEADERS, range(len(header)))
    if column is None:
        return
    splits = {_cell(row, column).casefold() for row in rows} - {""}
    if len(splits) > 1 and splits & {"train", "training"}:
        raise UsageError(
            f"{path} mixes several sets: its column {header[column]!r} holds "
            f"{', '.join(sorted(splits)[:4])}. Save the rows of each set as a file of its own."
        )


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
