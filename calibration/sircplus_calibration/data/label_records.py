"""Label files in JSON: JSON Lines, a list of records, Label Studio's tasks, or a plain mapping."""

import json
from pathlib import Path
from typing import Any

from sircplus.errors import UsageError
from sircplus_calibration.data.text import Rows


def is_json(path: Path, text: str) -> bool:
    """By its name or its beginning."""
    start = "".join(text[:200].split())
    return path.suffix.lower() in (".json", ".jsonl") or start.startswith(('{"', '[{"'))


def record_rows(path: Path, text: str) -> Rows:
    """The records as a table, by their number. Row 0 has their keys."""
    records = [row for value in _values(path, text) for row in _records(path, value)]
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = ([_cell(record.get(key)) for key in header] for record in records)
    return dict(enumerate([header, *rows]))


def _values(path: Path, text: str) -> list[Any]:
    """One document, or one on each line."""
    decoder, values, position = json.JSONDecoder(), [], 0
    try:
        while position < len(text):
            if text[position].isspace():
                position += 1
                continue
            value, position = decoder.raw_decode(text, position)
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is neither JSON nor JSON Lines: {error}.") from error
    if len(values) == 1 and isinstance(values[0], dict) and all("." in key for key in values[0]):
        return [{"path": name, "label": label} for name, label in values[0].items()]
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def _records(path: Path, value: Any) -> list[dict[str, Any]]:
    """A task of Label Studio gives one for each annotation, so that disagreement shows."""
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
    return [value["data"] | {"label": choices} for choices in chosen or [[]]]


def _cell(value: Any) -> str:
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)
