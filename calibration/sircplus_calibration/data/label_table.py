"""A CSV or JSON label file as a table, whose column of images is found by its content."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from sircplus.errors import UsageError
from sircplus.images.files import has_image_suffix
from sircplus_calibration.data.image_finder import ImageFinder
from sircplus_calibration.data.text import (
    DELIMITERS,
    Rows,
    cell_at,
    column_headed,
    read_text,
    split_rows,
    unclosed_quote,
)

_ID_HEADING = re.compile(r"(?i)(.*[ _])?(id|id_code|path|(file|image|img)_?(name|id|path)?)")
_FOOTER = re.compile(r"(?i)[-:=]*|#.*|((grand|sub) ?)?(total|sum|count)s?:?")
TRUE_LABEL, NONE_OF_THE_CLASSES = "true_label", "(none)"
_TRUTH = re.compile(
    r"(?i)(y[ _]?)?true|(ground[ _-]?)?truth|gt|gold|actual|"
    r"(true|(ground[ _-]?)?truth|gt|gold|actual|real|correct(ed)?|human|review(er|ed)?|final|new)"
    r"[ _-]?(label|class|category)"
)
_GUESS = re.compile(r"(?i)pred|model|guess|top[ _-]?\d|^(class_index|stage)$")
_TRUE = {"true", "t", "yes", "y", "1", "1.0"}
_FALSE = {"false", "f", "no", "n", "0", "0.0", ""}
_ROWS_TO_SNIFF = 200
_LONGEST_TO_SNIFF = 10_000


@dataclass(frozen=True, eq=False)
class Column:
    """A heading, which may be empty, and the cells by line number.

    What kind of column it is follows from `values`: those in the rows that surely list an image.
    """

    heading: str
    cells: dict[int, str]
    values: frozenset[str] = frozenset()

    @property
    def has_flags(self) -> bool:
        """Whether every cell is a spelling of true or false."""
        return all(cell.casefold() in _TRUE | _FALSE for cell in self.values)

    def is_set(self, line: int) -> bool:
        return self.cells[line].casefold() in _TRUE


@dataclass(frozen=True)
class LabelTable:
    """The rows that list an image. `ids` says that `images` leaves out the extensions."""

    images: dict[int, str]
    ids: bool
    columns: list[Column]  # all the others
    overflows: bool  # a row has more cells than the header
    row_word: str  # what a message calls a row


def check_only_truth(path: Path, labels: Column, others: Iterable[Column]) -> None:
    """Stop if another column may hold the true labels, since `label` also heads predictions."""
    if column_headed([labels.heading], [TRUE_LABEL], [0]) is not None:
        return
    own = {line: cell.casefold() for line, cell in labels.cells.items()}
    words = {cell for cell in own.values() if any(map(str.isalpha, cell))} - _TRUE - _FALSE
    for column in (each for each in others if not _GUESS.search(each.heading)):
        cells = {line: cell.casefold() for line, cell in column.cells.items() if cell}
        same = sum(cell == own[line] for line, cell in cells.items())
        named = sum(cell in words or cell == NONE_OF_THE_CLASSES for cell in cells.values())
        # Any column may hold numbers or yes and no, so those must also agree with the labels.
        alike = 2 * named > len(cells) or 3 * same > 2 * len(cells)
        if same < len(cells) and (alike or _TRUTH.fullmatch(column.heading)):
            raise UsageError(
                f"{path} has two columns that may hold the true labels, {labels.heading!r} and "
                f"{column.heading!r}, and they differ. Head the right one `{TRUE_LABEL}`."
            )


def read_table(path: Path, finder: ImageFinder) -> LabelTable:
    """Read the file, and drop its titles, comments and totals."""
    text = read_text(path)
    is_json = path.suffix.lower() in (".json", ".jsonl") or re.match(r'[\s\[]*{\s*"', text)
    rows = _record_rows(path, text) if is_json else {}
    readings = {"": list(islice(rows.values(), _ROWS_TO_SNIFF))} if is_json else _heads(path, text)
    delimiter, column, ids = _find_images(path, readings, finder)

    def names_image(row: list[str]) -> bool:
        cell = cell_at(row, column)
        return has_image_suffix(cell) or bool(finder.find(cell, ids=ids))

    top = 0
    if not is_json:
        rows = split_rows(path, text, delimiter)
        for line, row in rows.items():
            inner = [part for cell in row for part in cell.split("\n")[1:]]
            if any(names_image([c.strip(' "') for c in part.split(delimiter)]) for part in inner):
                raise unclosed_quote(path, line)
        first = next((line for line, row in rows.items() if names_image(row)), 0)
        above = [line for line in rows if line < first]
        # A missing file may look like any other word, and must not pass for a heading.
        headed = [line for line in above if _ID_HEADING.fullmatch(cell_at(rows[line], column))]
        top = max(headed or above, default=0)
    header = rows.get(top, [])
    again = [cell.casefold() for cell in header]
    body = {n: row for n, row in rows.items() if n > top and list(map(str.casefold, row)) != again}
    sure = {line: row for line, row in body.items() if names_image(row)}
    width = max((at + 1 for row in sure.values() for at, cell in enumerate(row) if cell), default=0)

    def is_missing_file(row: list[str]) -> bool:
        """Such a row stays, so that it is reported."""
        is_comment = width > 1 and sum(map(bool, row)) == 1
        return not (is_comment or _FOOTER.fullmatch(cell_at(row, column)))

    body = {line: row for line, row in body.items() if line in sure or is_missing_file(row)}
    columns = [
        Column(
            cell_at(header, at),
            {line: cell_at(row, at) for line, row in body.items()},
            frozenset(cell_at(row, at) for row in sure.values()) - {""},
        )
        for at in range(max(width, len(header), column + 1))
    ]
    overflows = any(any(row[len(header) :]) for row in sure.values())
    images = columns.pop(column).cells
    return LabelTable(images, ids, columns, overflows, "record" if is_json else "line")


def _heads(path: Path, text: str) -> dict[str, list[list[str]]]:
    """The first rows under each delimiter. Lines are split one by one, in case of a stray quote."""
    lines = [line[:_LONGEST_TO_SNIFF] for line in text.split("\n") if line][:_ROWS_TO_SNIFF]
    return {
        delimiter: [row for line in lines for row in split_rows(path, line, delimiter).values()]
        for delimiter in DELIMITERS + " "
    }


def _find_images(
    path: Path, readings: Mapping[str, list[list[str]]], finder: ImageFinder
) -> tuple[str, int, bool]:
    """The delimiter and column under which most cells name files, and whether those are ids."""
    columns: dict[tuple[str, int], list[str]] = defaultdict(list)
    for delimiter, rows in readings.items():
        for row in rows:
            for column, cell in enumerate(row):
                columns[delimiter, column].append(cell)
    found = {key: list(filter(finder.find, cells)) for key, cells in columns.items()}
    if any(found.values()):
        # A row that is split at the wrong character may also end in an image's name.
        return *max(found, key=lambda key: (len(found[key]), -sum(map(len, found[key])))), False
    names = [cell for cells in columns.values() for cell in cells if has_image_suffix(cell)]
    hits = Counter(
        key for key in columns for cell in set(columns[key]) if finder.find(cell, ids=True)
    )
    if names or not hits:
        such = f", such as {min(names, key=len)!r}" if names else ""
        raise UsageError(f"No row of {path} names an image file that exists{such}. {finder.advice}")
    # A column of row numbers or of numbered labels may fit files named 0, 1, 2 as well.
    delimiter = hits.most_common(1)[0][0][0]
    fitting = [key for key in hits if key[0] == delimiter]
    headed = [key for key in fitting if any(map(_ID_HEADING.fullmatch, columns[key][:10]))]
    if len(headed or fitting) > 1:
        raise UsageError(
            f"Several columns of {path} could hold the images' ids. Head only the right one `id`, "
            "or write the extensions."
        )
    return *(headed or fitting)[0], True


def _record_rows(path: Path, text: str) -> Rows:
    """JSON Lines, a list of records or `{path: label}` as numbered rows. Row 0 has the keys."""
    try:  # With commas between its lines, JSON Lines is the inside of a list.
        values = json.loads("[" + re.sub(r"}(?=[ \t]*\n\s*{)", "},", text) + "]")
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is neither JSON nor JSON Lines: {error}.") from error
    match values:
        case [list() as listed]:
            values = listed
        case [dict() as labels] if all("." in name for name in labels):
            values = [{"path": name, "label": label} for name, label in labels.items()]
    records = [record for value in values for record in _records(path, value)]
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = ([_cell(record.get(key)) for key in header] for record in records)
    return dict(enumerate([header, *rows]))


def _records(path: Path, value: Any) -> list[dict[str, Any]]:
    """A record as it is. A Label Studio task gives one per annotation, so disagreement shows."""
    if not isinstance(value, dict) or isinstance(value.get("images"), list):
        raise UsageError(
            f'{path} must hold a record for each image, such as {{"file_name": "1.jpg", '
            '"label": "cat"}. Convert it to that, or to a CSV of path and label.'
        )
    if not (isinstance(value.get("data"), dict) and "annotations" in value):
        return [value]
    try:
        chosen = [
            [name for result in made["result"] for name in result["value"].get("choices", ())]
            for made in value["annotations"]
            if not made.get("was_cancelled")
        ]
    except (AttributeError, KeyError, TypeError) as error:
        raise UsageError(f"{path} has a task that is not as Label Studio exports it.") from error
    return [value["data"] | {TRUE_LABEL: each, "annotation_id": ""} for each in chosen or [[]]]


def _cell(value: Any) -> str:
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)
