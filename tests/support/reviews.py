"""Review folders with known contents."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sircplus.review.layout import timestamp

RELEASED = Path(__file__).parents[1] / "core/released/review-0.1"
_START = datetime(2026, 3, 1, tzinfo=UTC)
_RECORD = json.loads(min(RELEASED.glob("accepted/*.json")).read_text())


def id_at(hours, number):
    return f"{timestamp(_START + timedelta(hours=hours))}-{number:024x}"


def write_note(folder, classes, bundle_id="one", promised_error=0.05):
    folder.mkdir(exist_ok=True)
    note = {"classes": classes, "promised_error": promised_error}
    (folder / f".bundle-{bundle_id}").write_text(json.dumps(note))


def write_record(folder, key, predicted, probability, decision="accept", **fields):
    """The files as the manual describes them, with an empty image."""
    top = _RECORD["prediction"] | {"label": predicted}
    record = _RECORD | {"prediction": top, "decision": decision, "bundle_id": "one"}
    record |= {"prediction_id": key, "kept_probability": probability, **fields}
    _write(folder / f"{decision}ed/{key}.json", json.dumps(record, indent=1))
    _write(folder / f"{decision}ed/{key}.png", "")


def write_label(folder, key, label, place="labels"):
    _write(folder / f"{place}/{key}.json", json.dumps({"label": label}))


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
