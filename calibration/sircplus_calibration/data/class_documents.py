"""Class lists in JSON, YAML or Python's notation, each read by its own parser."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from sircplus.errors import UsageError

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

_COMMENTS = r"\s*(?:#.*\n\s*)*"
_BRACKETED = re.compile(
    rf"{_COMMENTS}(?:\w+ *= *)?(\[[\s\S]*\]|\{{[\s\S]*\}}|\(\s*['\"][\s\S]*\))\s*"
)
_YAML = re.compile(rf"(?m)^ *- +\S.*\s+- +\S|^({'|'.join(NAME_KEYS)}):( *[\[{{]| *\n +\d+:)")


def parse_document(path: Path, text: str) -> object:
    """What the text holds, or None if it is in none of these notations."""
    suffix, bracketed = path.suffix.lower(), _BRACKETED.fullmatch(text)
    try:
        if suffix == ".json":
            return json.loads(text)
        if suffix not in (".yaml", ".yml") and bracketed:
            return ast.literal_eval(bracketed[1])
        if suffix in (".yaml", ".yml") or _YAML.search(text):
            return yaml.load(text, yaml.BaseLoader)  # builds only text, so `no` stays a name
    except (ValueError, SyntaxError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(
            f"{path} cannot be read as JSON, YAML or a Python list: {error}. Correct it, or write "
            "one name a line."
        ) from error
    return None


def names_in(document: object) -> list[str] | None:
    """From a list, `{name: index}` or `{index: name}`. None if it is not one of these."""
    names = numbered_names_in(document)
    return None if names is None else list(names.values())


def numbered_names_in(document: object) -> dict[int, str] | None:
    """The names in order, by the document's own numbers, which start at 0 or 1."""
    first = 0
    if isinstance(document, list) and all(isinstance(part, Mapping) for part in document):
        by_id = {str(part.get("id", at)): part.get("name") for at, part in enumerate(document)}
        document = by_id if len(by_id) == len(document) else None
    if isinstance(document, Mapping):
        keys, values = list(document), list(document.values())
        by_key, by_value = index_order(list(map(str, keys))), index_order(list(map(str, values)))
        numbered_names = all(isinstance(v, int) for v in values) and isinstance(
            next(iter(keys), None), str
        )
        if by_key and not (by_value and numbered_names):
            document, first = [values[position] for position in by_key.values()], min(by_key)
        elif by_value:
            document, first = [keys[position] for position in by_value.values()], min(by_value)
    if not isinstance(document, list | tuple) or not all(
        isinstance(name, str | int | float | list) for name in document
    ):
        return None
    names = (" ".join(map(str, name)) if isinstance(name, list) else str(name) for name in document)
    return dict(enumerate(names, first))


def index_order(cells: Sequence[str]) -> dict[int, int] | None:
    """The cells' positions by index, if they count from 0 or 1 in any order."""
    indices = [int(match[1]) for cell in cells if (match := INDEX.fullmatch(cell))]
    if sorted(indices) not in (list(range(len(cells))), list(range(1, len(cells) + 1))):
        return None
    return dict(sorted((index, position) for position, index in enumerate(indices)))
