"""A CSV or JSON file of images and labels. Columns are known by their content, not by position."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from sircplus.errors import UsageError
from sircplus.images.files import has_image_suffix
from sircplus_calibration.data.image_finder import ImageFinder
from sircplus_calibration.data.label_columns import read_columns
from sircplus_calibration.data.label_records import is_json, record_rows
from sircplus_calibration.data.split_column import Split
from sircplus_calibration.data.text import (
    DELIMITERS,
    Rows,
    cell_at,
    read_text,
    split_rows,
    unclosed_quote,
)

_ID_HEADING = re.compile(r"(?i)(.*[ _])?(id|id_code|image|img|(file|image|img)_?(name|id)?)")
_ROWS_TO_SNIFF = 200
_LONGEST_TO_SNIFF = 10_000


class Listing(NamedTuple):
    """The labels are all None if the file lists only images. `classes` has a one-hot header."""

    labels: dict[Path, str | None]
    classes: list[str]


class _Layout(NamedTuple):
    delimiter: str
    column: int
    ids: bool


def read_label_file(
    path: Path, wanted: Split | None = None, images: Sequence[Path] = ()
) -> Listing:
    """Of a file that lists several sets, only the `wanted` one is read."""
    finder, text = ImageFinder(path.parent, images), read_text(path)
    rows, (delimiter, column, ids) = _read_rows(path, text, finder)
    place = f"{path}, {'line' if delimiter else 'record'}"

    def names_image(row: list[str]) -> bool:
        cell = cell_at(row, column)
        return has_image_suffix(cell) or bool(finder.find(cell, ids=ids))

    for line, row in rows.items() if delimiter else ():
        inner = [part for cell in row for part in cell.split("\n")[1:]]
        if any(names_image([c.strip(' "') for c in part.split(delimiter)]) for part in inner):
            raise unclosed_quote(path, line)
    listed = {line: row for line, row in rows.items() if names_image(row)}
    above = [line for line in rows if line < min(listed, default=0)]
    # The id of a missing file looks like any other word, so it must not pass for a heading.
    headed = [line for line in above if ids and _ID_HEADING.fullmatch(cell_at(rows[line], column))]
    top = max(headed or above, default=-1) if delimiter else 0
    header = rows.get(top, [])
    body = {n: row for n, row in rows.items() if n > top and row != header}
    if ids:
        listed |= {n: row for n, row in body.items() if cell_at(row, column) and all(row[:2])}
    columns = read_columns(path, header, listed, column, wanted)

    labels: dict[Path, str | None] = {}
    cells: dict[Path, str] = {}
    for line, row in body.items():
        if line in columns.other_sets or not (cell := cell_at(row, column)):
            continue
        image, *others = finder.find(cell, ids=ids) or [finder.as_written(cell)]
        if others:
            raise UsageError(
                f"{place} {line}: {cell} may be {image} or {others[0]}. Write its whole path, or "
                "give --images only the folder that is meant."
            )
        if images and Path(first := cells.setdefault(image, cell)) != Path(cell):
            raise UsageError(
                f"{place} {line}: {cell} and {first} both lead to {image}. Give --images the "
                "folder from which these paths start."
            )
        found = columns.labels(row) if columns.labels else None
        if found is not None and len(found) != 1 and not names_image(row):
            continue  # a footer or a comment
        if found == []:
            raise UsageError(f"{place} {line}: {image.name} has no label.")
        label = found[0] if found else None
        one, *more = dict.fromkeys([labels.setdefault(image, label), *(found or ())])
        if more:
            raise UsageError(
                f"{place} {line}: {image.name} is both {one!r} and {more[0]!r}. Give it one label."
            )
    return Listing(labels, columns.classes)


def _read_rows(path: Path, text: str, finder: ImageFinder) -> tuple[Rows, _Layout]:
    """A JSON file's layout has no delimiter."""
    if is_json(path, text):
        rows = record_rows(path, text)
        return rows, _find_paths(path, {"": list(islice(rows.values(), _ROWS_TO_SNIFF))}, finder)
    head = list(islice(filter(None, text.split("\n")), _ROWS_TO_SNIFF))
    readings = {
        delimiter: [
            row
            for line in head
            for row in split_rows(path, line[:_LONGEST_TO_SNIFF], delimiter).values()
        ]
        for delimiter in DELIMITERS + " "
    }
    layout = _find_paths(path, readings, finder)
    return split_rows(path, text, layout.delimiter), layout


def _find_paths(
    path: Path, readings: Mapping[str, list[list[str]]], finder: ImageFinder
) -> _Layout:
    """The delimiter and the column with which most cells name real files."""
    columns: dict[tuple[str, int], list[str]] = defaultdict(list)
    for delimiter, rows in readings.items():
        for row in rows:
            for column, cell in enumerate(row):
                columns[delimiter, column].append(cell)
    found = {key: list(filter(finder.find, cells)) for key, cells in columns.items()}
    if any(found.values()):
        # A row that is split at the wrong character may also end in an image's name.
        best = max(found, key=lambda key: (len(found[key]), -sum(map(len, found[key]))))
        return _Layout(*best, ids=False)
    names = [cell for cells in columns.values() for cell in cells if has_image_suffix(cell)]
    hits = Counter(
        key for key in columns for cell in set(columns[key]) if finder.find(cell, ids=True)
    )
    if names or not hits:
        raise _no_images(path, finder, min(names, key=len, default=None))
    # A column of row numbers or of numbered labels may fit files named 0, 1, 2 as well.
    delimiter = hits.most_common(1)[0][0][0]
    fitting = [key for key in hits if key[0] == delimiter]
    headed = [key for key in fitting if any(map(_ID_HEADING.fullmatch, columns[key][:10]))]
    if len(headed or fitting) > 1:
        raise UsageError(
            f"Several columns of {path} could hold the images' ids. Head only the right one `id`, "
            "or write the extensions."
        )
    return _Layout(*(headed or fitting)[0], ids=True)


def _no_images(path: Path, finder: ImageFinder, example: str | None) -> UsageError:
    if finder.folders:
        folders = " or ".join(map(str, finder.folders))
        advice = f"Each row needs the path, name or id of an image below {folders}."
    else:
        advice = (
            f"A path is absolute or starts from {path.parent.resolve()}. If the images are in "
            "another folder, give it with --images FOLDER; a name or an id is then enough."
        )
    such = f", such as {example!r}" if example else ""
    return UsageError(f"No row of {path} names an image file that exists{such}. {advice}")
