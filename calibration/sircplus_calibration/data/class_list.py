"""The `--classes` file: the model's class names in output order."""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import yaml

from sircplus.errors import UsageError
from sircplus.names import composed
from sircplus_calibration.data.text import cell_at, column_headed, read_text, split_rows

INDEX = re.compile(r"(\d+)(\.0*)?")
NAME_KEYS = (
    "id2label",
    "class_to_idx",
    "idx_to_class",
    "label2id",
    "classes",
    "class_names",
    "label_names",
    "names",
    "labels",
    "categories",
)

_NAME_HEADINGS = ("name", "class_name", "label_name", "label", "class", "category")
_HEADING = re.compile(r"(?i)# .*|names?|(class(es)?|labels?|category)([ _](names?|ids?))?")
_NUMBERED = re.compile(r"(\d+)([:.)]\s+|[:.)](?!\d)|\s+)(\S.*)")
_QUOTED = re.compile(r"""(["'])((?:(?!\1).|\1\1)*)\1""")
_PYTHON = re.compile(r"(?s)\s*(?:#[^\n]*\n\s*)*(?:\w+ *= *)?(\[.*\]|\{.*\}|\(\s*['\"].*\))\s*")
_YAML = re.compile(rf"(?m)^ *- +\S.*\s+- +\S|^({'|'.join(NAME_KEYS)}):( *[\[{{]| *\n +\d+:)")

Numbered = dict[int, str]  # names in order, by the list's own numbers, which start at 0 or 1
IsLabel = Callable[[str], bool]


def read_class_list(path: Path, count: int, is_label: IsLabel) -> Numbered:
    """Read `count` names from lines, a table, JSON, YAML or a Python literal.

    `is_label` tells whether the data uses a name, which then cannot be a heading.
    """
    if "," in str(path) and not path.exists():
        raise UsageError("--classes takes a file. Write the names in one, a name a line.")
    text = read_text(path)
    if (document := _parse_document(path, text)) is not None:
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
    """Normalize the names' spelling, and refuse blank or repeated ones."""
    spelled = [composed(name).replace("\xa0", " ").strip() for name in names]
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


def names_in(document: object) -> list[str] | None:
    """The names in a list, `{name: index}` or `{index: name}`. None for anything else."""
    return list(_numbered_names_in(document).values()) or None


def _numbered_names_in(document: object) -> Numbered:
    if isinstance(document, list | tuple):
        document = dict(enumerate(document))
    if not isinstance(document, Mapping):
        return {}
    keys, values = list(document), list(document.values())
    readings = [(keys, values), (values, keys)]
    if all(isinstance(key, str) and isinstance(value, int) for key, value in document.items()):
        readings.reverse()  # the names may be numbers too
    for indices, names in readings:
        # A list holds the parts of one name, as in Keras's ["n01440764", "tench"].
        names = [" ".join(map(str, name)) if isinstance(name, list) else name for name in names]
        if all(isinstance(name, str | int | float) for name in names) and (
            order := _index_order(list(map(str, indices)))
        ):
            return {index: str(names[position]) for index, position in order.items()}
    return {}


def _index_order(cells: Sequence[str]) -> dict[int, int] | None:
    """Each index with the position of its cell, if the cells count from 0 or 1 in any order."""
    indices = [int(match[1]) for cell in cells if (match := INDEX.fullmatch(cell))]
    if sorted(indices) not in (list(range(len(cells))), list(range(1, len(cells) + 1))):
        return None
    return dict(sorted((index, position) for position, index in enumerate(indices)))


def _parse_document(path: Path, text: str) -> object:
    """Parse JSON, YAML or a Python literal. None if the text is none of them."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".json":
            return json.loads(text)
        if suffix not in (".yaml", ".yml") and (literal := _PYTHON.fullmatch(text)):
            return ast.literal_eval(literal[1])
        if suffix in (".yaml", ".yml") or _YAML.search(text):
            return yaml.load(text, yaml.BaseLoader)  # builds only text, so `no` stays a name
    except (ValueError, SyntaxError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(
            f"{path} cannot be read as JSON, YAML or a Python list: {error}. Correct it, or write "
            "one name a line."
        ) from error
    return None


def _from_document(path: Path, document: object) -> Numbered:
    parts = document if isinstance(document, dict) else {}
    if key := next((key for key in NAME_KEYS if isinstance(parts.get(key), dict | list)), None):
        document = parts[key]
    if key in ("class_to_idx", "label2id") and isinstance(document, dict):
        # YAML was read as text, which hides the indices where the names are numbers too.
        document = {name: int(at) if str(at).isdecimal() else at for name, at in document.items()}
    if not (names := _numbered_names_in(document)):
        raise UsageError(
            f'{path} must list the names in output order, as in ["cat", "dog"], or map them to '
            "0, 1, 2, … with none missing or repeated. Put that at the top level, or directly "
            "under a key such as `classes`."
        )
    return names


def _from_table(path: Path, text: str, count: int) -> Numbered | None:
    """Read a table with an index column or a header. None if the text is no such table."""
    for delimiter in "\t;,":
        every = list(split_rows(path, text, delimiter).values())
        rows = [row for row in every if sum(map(bool, row)) > 1]
        if len(rows) == len(text.strip().splitlines()) == 1 and len(rows[0]) == count:
            return dict(enumerate(rows[0]))
        most_numbers = 0
        for column in range(max(map(len, rows), default=0)):
            # Rows without an index are titles or footers.
            body = [row for row in rows if INDEX.fullmatch(cell_at(row, column))]
            if len(body) > 1 and (order := _index_order([row[column] for row in body])):
                *_, header = [[], *rows[: rows.index(body[0])]]
                names = _name_cells(path, header, body, column)
                return {index: names[position] for index, position in order.items()}
            most_numbers = max(most_numbers, len(body))
        if most_numbers >= count and (delimiter != "\t" or INDEX.fullmatch(rows[-1][0])):
            raise UsageError(
                f"{path} must give each class the number of its output: 0, 1, 2, … with none "
                "missing or repeated."
            )
        if rows and column_headed(rows[0], _NAME_HEADINGS, range(len(rows[0]))) is not None:
            header, *body = every[every.index(rows[0]) :]
            body = [row for row in body if not row[0].startswith("# ")]
            if (names := _name_cells(path, header, body)) != [row[0] for row in body]:
                _check_in_order(path, body)
            return dict(enumerate(names))
    return None


def _check_in_order(path: Path, body: list[list[str]]) -> None:
    """Stop where a first column such as LABEL_2, LABEL_0, LABEL_1 counts in another order."""
    numbers = [int(found[2]) for row in body if (found := re.search(r"(^|_)(-?\d+)$", row[0]))]
    if len(numbers) > 1 and numbers != sorted(numbers):
        raise UsageError(f"{path} may list its classes out of order. Write each as INDEX,NAME.")


def _name_cells(
    path: Path, header: list[str], body: list[list[str]], indices: int | None = None
) -> list[str]:
    filled = {at for row in body for at, cell in enumerate(row) if cell and at != indices}
    column = column_headed(header, _NAME_HEADINGS, set(range(len(header))) - {indices})
    if column is None and len(filled) == 1:
        (column,) = filled
    elif column is None or max(filled, default=0) >= len(header):
        raise UsageError(
            f"{path} has {len(filled)} columns besides the indices. Head the one with the names "
            "`name`, and put quotes around names that contain the delimiter."
        )
    return [cell_at(row, column) for row in body]


def _from_lines(path: Path, text: str, count: int, is_label: IsLabel) -> Numbered:
    # An unquoted comma belongs to the name, as in "tench, Tinca tinca".
    lines = (line.strip(" \t,;").partition("\t")[0].strip() for line in text.split("\n"))
    names = [_unquoted(line) for line in lines if line]
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    order = _index_order([match[1] for match in numbered]) if len(numbered) >= count else None
    if order and not any(is_label(match[0]) for match in numbered):
        if _are_indices(numbered, is_label):
            return {index: _unquoted(numbered[at][3]) for index, at in order.items()}
        if list(order.values()) != sorted(order.values()):
            raise UsageError(
                f"In {path}, the number in {numbered[0][0]!r} may be an index or part of the "
                "name. Write each line as INDEX,NAME."
            )
    # A class may be missing from the data, so a title must either end in a heading or stand above
    # names that the data all uses. A heading never stands in for a class that was left out.
    title, below = names[: max(1, len(names) - count)], names[max(1, len(names) - count) :]
    complete = len(below) == count and all(map(is_label, below))
    if title and not any(map(is_label, title)) and (complete or _HEADING.fullmatch(title[-1])):
        names = below
    return dict(enumerate(names))


def _are_indices(lines: list[re.Match[str]], is_label: IsLabel) -> bool:
    """Tell `0 cat` and `1. cat`, which have an index, from `1 star`, which has none."""
    if any(is_label(line[3]) or line[2].strip() for line in lines):
        return True
    words = {line[3].removesuffix("s") for line in lines}
    return len(words) == len(lines) and any(int(line[1]) == 0 for line in lines)


def _unquoted(name: str) -> str:
    quoted = _QUOTED.fullmatch(name)
    return quoted[2].replace(2 * quoted[1], quoted[1]) if quoted else name
