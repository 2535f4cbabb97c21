"""A review folder as the commands take it: with a CSV of labels, and with every weight known."""

import re
from dataclasses import replace
from datetime import UTC, date, datetime
from pathlib import Path

from sircplus.errors import UsageError
from sircplus.names import composed
from sircplus.review.folder import Review, ReviewReader
from sircplus.review.layout import ID_PATTERN, is_prediction_id, timestamp
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.data.label_table import (
    NONE_OF_THE_CLASSES,
    TRUE_LABEL,
    Column,
    check_only_truth,
)
from sircplus_calibration.data.text import (
    DELIMITERS,
    cell_at,
    column_headed,
    read_text,
    split_rows,
    unclosed_quote,
)
from sircplus_calibration.run_log import logger

_SWALLOWED_ROW = re.compile(r"\n.*" + ID_PATTERN.strip("^$"))


def read_review(
    folder: Path,
    labels: Path | None = None,
    *,
    since: str | date | None = None,
    review_accepted: float | None = None,
    review_rejected: float | None = None,
) -> Review:
    """The folder's images, with the labels of the CSV laid over its own.

    The two shares are needed only for images whose records do not say how they were sampled.
    """
    try:
        review = ReviewReader(folder).read()
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not review.images:
        raise UsageError(
            f"{folder} has no stored answers in accepted/ or rejected/. Give the folder that "
            "`sircplus serve --review-folder` wrote."
        )
    review = review.with_shares(review_accepted, review_rejected)
    if labels:
        review = review.with_labels(_class_names(labels, review))
    return _since(review, since) if since else review


def _since(review: Review, since: str | date) -> Review:
    try:
        moment = datetime.fromisoformat(str(since))
    except ValueError:
        raise UsageError("--since takes a time in UTC: 2026-03-31, or 2026-03-31T14:00.") from None
    start = timestamp(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
    if not (images := [image for image in review.images if image.prediction_id >= start]):
        raise UsageError(f"No image was stored since {since}.")
    return replace(review, images=images, missed=[m for m in review.missed if m.until >= start])


def _class_names(path: Path, review: Review) -> dict[str, str | None]:
    """Each id's label, spelled as the bundle that answered spells it."""
    cells = _read_cells(path)
    bundle_of = {image.prediction_id: image.bundle_id for image in review.images}
    if cells and not cells.keys() & bundle_of.keys():
        logger.warning("No prediction_id in %s is that of a stored image.", path)
    known = {key: Classes(note.classes, note.class_aliases) for key, note in review.bundles.items()}
    predicted = Classes(tuple(sorted({image.predicted for image in review.images})), {})

    def spelled(cell: str, bundle_id: str) -> str | None:
        if cell.casefold() == NONE_OF_THE_CLASSES:
            return None
        own = [known[bundle_id]] if bundle_id in known else []
        for classes in (*own, *known.values()):  # a later bundle may have gained the class
            if len(names := {classes.names[index] for index in classes.candidates(cell)}) == 1:
                return names.pop()
        if own:
            raise UsageError(
                f"The label {cell!r} in {path} is not one of the classes, which begin with "
                f"{', '.join(own[0].names[:3])}. For none of them, write {NONE_OF_THE_CLASSES}."
            )
        # Without the bundle's own list a number cannot be read as an index.
        found = predicted.candidates(cell)
        if found and (not cell.isdigit() or predicted.names[found[0]].isdigit()):
            return predicted.names[found[0]]
        logger.warning("No stored answer is %r, so that label always counts as a mistake.", cell)
        return cell

    pairs = {key: (cell, bundle_of[key]) for key, cell in cells.items() if key in bundle_of}
    names = {pair: spelled(*pair) for pair in dict.fromkeys(pairs.values())}
    return {key: names[pairs[key]] if key in pairs else cell for key, cell in cells.items()}


def _read_cells(path: Path) -> dict[str, str]:
    """A blank label is one not given yet, and a later row corrects an earlier one."""
    text = read_text(path)
    for delimiter in DELIMITERS:
        if found := _find_header(split_rows(path, "\n".join(text.split("\n", 5)[:5]), delimiter)):
            break
    else:
        raise UsageError(f"{path} needs a first row with the headings prediction_id and label.")
    header_line, header, id_column, label_column = found
    rows, cells = split_rows(path, text, delimiter), {}
    body = {line: row for line, row in rows.items() if line > header_line and row != header}
    columns = [
        Column(heading, {line: cell_at(row, at) for line, row in body.items()})
        for at, heading in enumerate(header)
    ]
    check_only_truth(path, columns[label_column], columns)
    for line, row in rows.items():
        if any(_SWALLOWED_ROW.search(cell) for cell in row if "\n" in cell):
            raise unclosed_quote(path, line)
        given, label = cell_at(row, id_column), cell_at(row, label_column)
        if line <= header_line or not label or given.casefold() == "prediction_id":
            continue
        if any(row[len(header) :]):
            raise UsageError(
                f"{path}, line {line} has more cells than headings. Put quotes around a label "
                f"that contains {delimiter!r}."
            )
        # An image's file name or path will do for its id.
        key = given.replace("\\", "/").rpartition("/")[2].partition(".")[0]
        if not is_prediction_id(key):
            raise UsageError(
                f"{path}, line {line}: {given[:80]!r} is not a prediction_id. Use the one in the "
                "answer, or the name of the stored image."
            )
        cells[key] = composed(label)
    return cells


def _find_header(rows: dict[int, list[str]]) -> tuple[int, list[str], int, int] | None:
    """Its line and cells, and the columns of the ids and the labels."""
    for line, row in rows.items():
        ids = column_headed(row, ["prediction_id"], range(len(row)))
        labels = column_headed(row, [TRUE_LABEL, "label"], range(len(row)))
        if ids is not None and labels is not None:
            return line, row, ids, labels
    return None
