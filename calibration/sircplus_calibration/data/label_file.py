"""The images of a label file, each with its label."""

from collections.abc import Sequence
from pathlib import Path

from sircplus.errors import UsageError
from sircplus_calibration.data.image_finder import ImageFinder
from sircplus_calibration.data.label_table import Column, LabelTable, read_table
from sircplus_calibration.data.split_column import Split, lines_of, split_named, splits_in
from sircplus_calibration.data.text import column_headed, composed

_LABEL_HEADINGS = ("label", "labels", "class", "class_name", "category", "target", "choice")
_NO_CLASS = "unlabeled"  # Roboflow adds this column


def read_label_file(
    path: Path, wanted: Split | None = None, folders: Sequence[Path] = ()
) -> tuple[dict[Path, str | None], list[str]]:
    """Each image's label, and the classes that head one-hot columns.

    The labels are all None if the file lists only images. Of a file that lists several sets, only
    the `wanted` one is read.
    """
    finder = ImageFinder(path.parent, folders)
    table = read_table(path, finder)
    label_columns = _label_columns(path, table)
    one_hot = label_columns if len(label_columns) > 1 else []
    classes = {c: composed(c.heading) for c in one_hot if c.heading.casefold() != _NO_CLASS}
    others = [column for column in table.columns if column not in label_columns]

    labels: dict[Path, str | None] = {}
    cells: dict[Path, str] = {}
    for line in lines_of(path, wanted, table.images, others):
        cell, place = table.images[line], f"{path}, {table.row_word} {line}"
        image, *alike = finder.find(cell, ids=table.ids) or [finder.as_written(cell)]
        if alike:
            raise UsageError(
                f"{place}: {cell} may be {image} or {alike[0]}. Write its whole path, or give "
                "--images only the folder that is meant."
            )
        if folders and Path(first := cells.setdefault(image, cell)) != Path(cell):
            raise UsageError(
                f"{place}: {cell} and {first} both lead to {image}. Give --images the folder from "
                "which these paths start."
            )
        if one_hot:
            found = [name for column, name in classes.items() if column.is_set(line)]
        else:
            found = [composed(c.cells[line]) for c in label_columns if c.cells[line]]
        if label_columns and not found:
            raise UsageError(f"{place}: {image.name} has no label.")
        one, *more = dict.fromkeys([labels.setdefault(image, next(iter(found), None)), *found])
        if more:
            raise UsageError(
                f"{place}: {image.name} is both {one!r} and {more[0]!r}. Give it one label."
            )
    return labels, list(classes.values())


def _label_columns(path: Path, table: LabelTable) -> list[Column]:
    """The column headed as the labels; else one-hot columns; else the only other one, if any."""
    headings = [column.heading for column in table.columns]
    filled = [column for column in table.columns if any(column.cells.values())]
    if (headed := column_headed(headings, _LABEL_HEADINGS, range(len(headings)))) is not None:
        if table.overflows:
            raise UsageError(
                f"{path} has rows with more cells than its header. Put quotes around labels that "
                "contain the delimiter."
            )
        return [column for column in filled if column is table.columns[headed]]
    rest = [column for column in filled if not splits_in(column)]
    # Among one-hot columns `train` is a class, whereas `is_train` marks a set.
    hot = [c for c in filled if c.heading and (c in rest or split_named(c.heading))]
    if rest and 1 < len(hot) == len({c.heading for c in hot}) and all(c.has_flags for c in hot):
        return hot
    if len(rest) > 1:
        raise UsageError(
            f"{path} has {len(rest)} columns besides the paths. Head the one with the labels "
            "`label`, and put quotes around labels that contain the delimiter. Of one-hot "
            "columns, keep only those, each headed by its class and filled with 0 and 1."
        )
    return rest
