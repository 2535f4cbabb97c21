"""Text files as spreadsheets and editors save them."""

import csv
import io
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

import charset_normalizer

from sircplus.errors import UsageError

DELIMITERS = ",;\t|"


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    match = charset_normalizer.from_bytes(
        data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0
    ).best()
    if match is None or "\0" in str(match):
        raise UsageError(f"{path} is not a text file. From a spreadsheet, save it as CSV UTF-8.")
    return str(match).replace("\ufeff", "").replace("\x1a", "")


def split_rows(text: str, delimiter: str) -> dict[int, list[str]]:
    """The rows that are not blank, by line number, with their cells stripped."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows[reader.line_num] = cells
    except csv.Error as error:
        raise UsageError(f"Line {reader.line_num} cannot be read as CSV: {error}.") from error
    return rows


def column_headed(header: list[str], names: Sequence[str], among: Collection[int]) -> int | None:
    """The column with the earliest of these headings."""
    cells = ["_".join(cell.casefold().split()) for cell in header]
    found = (i for name in names for i, cell in enumerate(cells) if cell == name and i in among)
    return next(found, None)


def composed(name: str) -> str:
    """One spelling for accents, which macOS stores as separate characters."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())
