"""The `--classes` file: the model's class names in output order."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path

from sircplus.errors import UsageError
from sircplus_calibration.data.class_documents import (
    INDEX,
    NAME_KEYS,
    index_order,
    numbered_names_in,
    parse_document,
)
from sircplus_calibration.data.text import column_headed, composed, read_text, split_rows

_HEADING = re.compile(r"(?i)^#|^sep=|\b(class(es)?|labels?|names?|categor(y|ies)|index|id)\b")
_NUMBERED = re.compile(r"(\d+)([:.)]\s+|[:.)](?!\d)|\s+)(\S.*)")
_QUOTED = re.compile(r"""(["'])((?:(?!\1).|\1\1)*)\1""")
_NAME_HEADERS = ("name", "class_name", "label_name", "label", "class", "category")
_MAX_HEADING_ROWS = 4
_INDEX_BY_NAME = ("class_to_idx", "label2id")
_DEEPEST = 8

Numbered = dict[int, str]


def read_class_list(path: Path, count: int, is_label: Callable[[str], bool]) -> Numbered:
    """One name a line, with or without an index column; or JSON, YAML or a Python list.

    The names come in order, by the list's own numbers, which start at 0 or 1. `is_label` tells
    whether the data uses a name, which therefore cannot be a heading.
    """
    if "," in str(path) and not path.exists():
        raise UsageError("--classes takes a file. Write the names in one, a name a line.")
    text = re.sub(r"(?m)^```.*", "", read_text(path))
    if (document := parse_document(path, text)) is not None:
        names = _from_document(path, document)
    else:
        names = _from_table(path, text, count) or _from_lines(path, text, count, is_label)
    if len(names) != count:
        raise UsageError(
            f"{path} lists {len(names)} classes, but the model has {count} outputs. It needs one "
            "name a line, in the order of the outputs."
        )
    return dict(zip(names, distinct_names(list(names.values()), str(path)), strict=True))


def distinct_names(names: Sequence[str], origin: str) -> list[str]:
    """The names in one spelling. An answer could not tell two classes of one name apart."""
    spelled = [composed(name).strip() for name in names]
    for output, name in enumerate(spelled):
        if not name or "\n" in name:
            raise UsageError(f"{origin} has no name on one line for output {output}: {name!r}.")
    if repeated := [name for name, times in Counter(spelled).items() if times > 1]:
        outputs = [output for output, name in enumerate(spelled) if name == repeated[0]]
        raise UsageError(
            f"{origin} gives the name {repeated[0]!r} to the outputs {outputs}. Give each class a "
            "name of its own."
        )
    return spelled


def _from_table(path: Path, text: str, count: int) -> Numbered | None:
    """The names beside an index column. Rows without an index are titles or footers."""
    for delimiter in "\t;,":
        rows = [
            row for row in split_rows(path, text, delimiter).values() if sum(map(bool, row)) > 1
        ]
        if len(rows) == 1 and len(rows[0]) == count and len(text.strip().splitlines()) == 1:
            return dict(enumerate(rows[0]))
        for column in range(max(map(len, rows), default=0)):
            indexed = [row for row in rows if column < len(row) and INDEX.fullmatch(row[column])]
            if len(indexed) < 2:
                continue
            for body in (indexed, indexed[-count:]):  # a title may hold a number too
                if order := index_order([row[column] for row in body]):
                    header = rows[: rows.index(body[0])][-1:]
                    names = _name_cells(path, header[0] if header else [], body, column)
                    return {index: names[position] for index, position in order.items()}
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


def _from_lines(path: Path, text: str, count: int, is_label: Callable[[str], bool]) -> Numbered:
    # An unquoted comma belongs to the name, as in "tench, Tinca tinca".
    lines = (line.strip(" \t,;").partition("\t")[0].strip() for line in text.split("\n"))
    names = [_unquoted(line) for line in lines if line]
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    for body in (numbered, numbered[-count:]):
        if len(body) >= count and (order := index_order([match[1] for match in body])):
            if _are_indices(body, is_label):
                return {index: _unquoted(body[at][3]) for index, at in order.items()}
            if list(order.values()) != sorted(order.values()) and not any(
                is_label(match[0]) for match in body
            ):
                raise UsageError(
                    f"In {path}, the number in {body[0][0]!r} may be an index or part of the name. "
                    "Write each line as INDEX,NAME."
                )

    surplus, below = names[:-count], names[-count:]
    if surplus and len(surplus) <= _MAX_HEADING_ROWS and not any(map(is_label, surplus)):
        # A class may be missing from the data too, so a heading must also look like one, unless
        # the data uses every name below it.
        headed = any(_HEADING.search(row.replace("_", " ")) for row in surplus)
        if headed or all(map(is_label, below)):
            return dict(enumerate(below))
    if column_headed(names, _NAME_HEADERS, {0}) is not None and not is_label(names[0]):
        names = names[1:]  # or it would stand in for a class that was left out
    return dict(enumerate(names))


def _are_indices(lines: list[re.Match[str]], is_label: Callable[[str], bool]) -> bool:
    """`0 cat` has an index and `1 star` has none. Where the data uses either form, it decides."""
    if any(is_label(line[0]) for line in lines):
        return False
    if any(is_label(line[3]) or line[2].strip() for line in lines):
        return True
    words = {line[3].removesuffix("s") for line in lines}
    return len(words) == len(lines) and any(int(line[1]) == 0 for line in lines)


def _unquoted(name: str) -> str:
    quoted = _QUOTED.fullmatch(name)
    return quoted[2].replace(2 * quoted[1], quoted[1]) if quoted else name


def _with_indices(part: object) -> object:
    """YAML is read as text, which would hide which side is the index where names are numbers."""
    if not isinstance(part, dict):
        return part
    return {name: int(at) if str(at).isdecimal() else at for name, at in part.items()}


def _named_parts(document: object) -> list[object]:
    """What stands under the usual keys, at the shallowest level that has any."""
    level = [document]
    for _ in range(_DEEPEST):
        mappings = [part for part in level if isinstance(part, Mapping)]
        for key in NAME_KEYS:
            if found := [part[key] for part in mappings if isinstance(part.get(key), dict | list)]:
                return list(map(_with_indices, found)) if key in _INDEX_BY_NAME else found
        lists = [part for part in level if isinstance(part, list)]
        inner = chain(*(part.values() for part in mappings), *lists)
        level = list({id(part): part for part in inner}.values())  # YAML's aliases share parts
    return [document]


def _from_document(path: Path, document: object) -> Numbered:
    document, *others = _named_parts(document)
    if (names := numbered_names_in(document)) is not None:
        if any(numbered_names_in(other) != names for other in others):
            raise UsageError(f"{path} holds several lists of classes that differ. Keep one.")
        return names
    if isinstance(document, Mapping):
        raise _bad_indices(path)
    raise UsageError(f'{path} must list the names in output order, as in ["cat", "dog"].')


def _bad_indices(path: Path) -> UsageError:
    return UsageError(
        f"{path} must give each class the number of its output: 0, 1, 2, … with none missing or "
        "repeated."
    )
