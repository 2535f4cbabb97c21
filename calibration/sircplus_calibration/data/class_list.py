"""The `--classes` file: the model's class names in output order."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from sircplus.errors import UsageError
from sircplus_calibration.data.text import composed, read_text, split_rows

_HEADING = re.compile(r"(?i)^#|^sep=|\b(class(es)?|labels?|names?|categor(y|ies)|index|id)\b")
_NUMBERED = re.compile(r"(\d+)[\s:.)]+(\S.*)")
_MAX_HEADING_ROWS = 4


def read_class_list(path: Path, count: int, is_label: Callable[[str], bool]) -> list[str]:
    """One name a line, with or without an index column, or JSON.

    `is_label` tells whether the data uses a name, which therefore cannot be a heading.
    """
    text = read_text(path)
    names = _from_json(path, text) if path.suffix.lower() == ".json" else _from_lines(text, count)
    surplus = names[: max(0, len(names) - count)]
    if surplus and len(surplus) <= _MAX_HEADING_ROWS and not any(map(is_label, surplus)):
        # A class may be missing from the data too, so a heading must also look like one, unless
        # the data uses every name below it.
        below = names[len(surplus) :]
        headed = any(_HEADING.search(row.replace("_", " ")) for row in surplus)
        if headed or all(map(is_label, below)):
            names = below
    if len(names) != count:
        raise UsageError(
            f"{path} lists {len(names)} classes, but the model has {count} outputs. It needs one "
            "name a line, in the order of the outputs."
        )
    return [composed(name) for name in names]


def _from_lines(text: str, count: int) -> list[str]:
    for delimiter in "\t;,":
        rows = [[cell for cell in row if cell] for row in split_rows(text, delimiter).values()]
        if all(len(row) == 2 for row in rows[-count:]):
            for pairs in (rows[-count:], [row[::-1] for row in rows[-count:]]):
                if names := _by_index([(index, name) for index, name in pairs], count):
                    return [" ".join(row) for row in rows[:-count]] + names
    # One column. An unquoted comma belongs to the name, as in "tench, Tinca tinca".
    lines = [line.strip(" \t,;") for line in text.splitlines()]
    names = [row[0] for row in split_rows("\n".join(lines), "\t").values() if row[0]]
    numbered = [match.groups() for name in names[-count:] if (match := _NUMBERED.fullmatch(name))]
    indexed = _by_index([(index, name) for index, name in numbered], count)
    return names[:-count] + indexed if indexed else names


def _by_index(pairs: list[tuple[str, str]], count: int) -> list[str] | None:
    """The names, if their indices count from 0 or 1 in any order."""
    names = {int(index): name for index, name in pairs if index.isdecimal()}
    if sorted(names) not in (list(range(count)), list(range(1, count + 1))):
        return None
    return [names[index] for index in sorted(names)]


def _from_json(path: Path, text: str) -> list[str]:
    """A list, `{name: index}` as torchvision's `class_to_idx`, or `{index: name}`."""
    try:
        document = json.loads(text)
        if isinstance(document, dict):
            document = document.get("id2label", document)
            if all(isinstance(value, int) for value in document.values()):
                document = {index: name for name, index in document.items()}
            document = [document[index] for index in sorted(document, key=int)]
        return [" ".join(name) if isinstance(name, list) else str(name) for name in document]
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{path} is neither a JSON list of names nor a mapping by index: {error}"
        ) from error
