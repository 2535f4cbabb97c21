"""The `--classes` file: the model's class names in output order."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from sircplus.errors import UsageError
from sircplus_calibration.data.text import column_headed, composed, read_text, split_rows

INDEX = re.compile(r"(\d+)(\.0*)?")

_HEADING = re.compile(r"(?i)^#|^sep=|\b(class(es)?|labels?|names?|categor(y|ies)|index|id)\b")
_NUMBERED = re.compile(r"(\d+)[\s:.)]+(\S.*)")
_NAME_HEADERS = ("name", "class_name", "label_name", "label", "class", "category")
_JSON_WRAPPERS = ("id2label", "class_to_idx", "classes", "class_names", "names", "labels")
_MAX_HEADING_ROWS = 4


def read_class_list(path: Path, count: int, is_label: Callable[[str], bool]) -> list[str]:
    """One name a line, with or without an index column, or JSON.

    `is_label` tells whether the data uses a name, which therefore cannot be a heading.
    """
    if "," in str(path) and not path.exists():
        raise UsageError("--classes takes a file. Write the names in one, a name a line.")
    text = read_text(path)
    if path.suffix.lower() == ".json":
        names = _from_json(path, text)
    else:
        names = _from_table(path, text, count) or _from_lines(text, count, is_label)
    if len(names) != count:
        raise UsageError(
            f"{path} lists {len(names)} classes, but the model has {count} outputs. It needs one "
            "name a line, in the order of the outputs."
        )
    return [composed(name) for name in names]


def _from_table(path: Path, text: str, count: int) -> list[str] | None:
    """The names beside an index column. Rows without an index are titles or footers."""
    for delimiter in "\t;,":
        rows = [row for row in split_rows(text, delimiter).values() if sum(map(bool, row)) > 1]
        if len(rows) == 1 and len(rows[0]) == count and len(text.strip().splitlines()) == 1:
            return rows[0]
        for column in range(max(map(len, rows), default=0)):
            indexed = [row for row in rows if column < len(row) and INDEX.fullmatch(row[column])]
            if len(indexed) < 2:
                continue
            for body in (indexed, indexed[-count:]):  # a title may hold a number too
                if order := _order([row[column] for row in body]):
                    header = rows[: rows.index(body[0])][-1:]
                    names = _name_cells(path, header[0] if header else [], body, column)
                    return [names[position] for position in order]
        if sum(bool(INDEX.fullmatch(row[0])) for row in rows) >= count:
            raise _bad_indices(path)
    return None


def _name_cells(path: Path, header: list[str], body: list[list[str]], indices: int) -> list[str]:
    filled = {column for row in body for column, cell in enumerate(row) if cell} - {indices}
    column = min(filled) if len(filled) == 1 else column_headed(header, _NAME_HEADERS, filled)
    if (
        column is None
        or (len(filled) > 1 and max(filled) >= len(header))
        or not all(column < len(row) and row[column] for row in body)
    ):
        raise UsageError(
            f"{path} has {len(filled)} columns besides the indices. Head the one with the names "
            "`name`, fill it in every row, and put quotes around names that contain the delimiter."
        )
    return [row[column] for row in body]


def _from_lines(text: str, count: int, is_label: Callable[[str], bool]) -> list[str]:
    # An unquoted comma belongs to the name, as in "tench, Tinca tinca".
    lines = [line.strip(" \t,;") for line in text.splitlines() if not line.startswith("```")]
    names = [row[0] for row in split_rows("\n".join(lines), "\t").values() if row[0]]
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    for body in (numbered, numbered[-count:]):
        if len(body) >= count and (order := _order([match[1] for match in body])):
            return [body[position][2] for position in order]

    surplus, below = names[:-count], names[-count:]
    if surplus and len(surplus) <= _MAX_HEADING_ROWS and not any(map(is_label, surplus)):
        # A class may be missing from the data too, so a heading must also look like one, unless
        # the data uses every name below it.
        headed = any(_HEADING.search(row.replace("_", " ")) for row in surplus)
        if headed or all(map(is_label, below)):
            return below
    if column_headed(names, _NAME_HEADERS, {0}) is not None and not is_label(names[0]):
        return names[1:]  # or it would stand in for a class that was left out
    return names


def _from_json(path: Path, text: str) -> list[str]:
    """A list, `{name: index}` as torchvision's `class_to_idx`, or `{index: name}`."""
    try:
        document = json.loads(text)
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    if isinstance(document, dict):
        inner = (document.get(key) for key in _JSON_WRAPPERS)
        document = next((part for part in inner if isinstance(part, dict | list)), document)
    if isinstance(document, dict):
        keys, values = list(document), list(document.values())
        by_key, by_value = _order(keys), _order(list(map(str, values)))
        if by_key and not (by_value and all(isinstance(value, int) for value in values)):
            document = [values[position] for position in by_key]
        elif by_value:
            document = [keys[position] for position in by_value]
        else:
            raise _bad_indices(path)
    if not isinstance(document, list) or not all(
        isinstance(name, str | int | float | list) for name in document
    ):
        raise UsageError(f'{path} must list the names in output order, as in ["cat", "dog"].')
    return [" ".join(map(str, name)) if isinstance(name, list) else str(name) for name in document]


def _order(cells: Sequence[str]) -> list[int] | None:
    """The cells' positions by index, if they count from 0 or 1 in any order."""
    indices = [int(match[1]) for cell in cells if (match := INDEX.fullmatch(cell))]
    if sorted(indices) not in (list(range(len(cells))), list(range(1, len(cells) + 1))):
        return None
    return sorted(range(len(cells)), key=indices.__getitem__)


def _bad_indices(path: Path) -> UsageError:
    return UsageError(
        f"{path} must give each class the number of its output: 0, 1, 2, … with none missing or "
        "repeated."
    )
