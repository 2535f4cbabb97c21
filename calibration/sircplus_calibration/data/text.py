"""Text files as spreadsheets and editors save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

from bs4.dammit import UnicodeDammit

from sircplus.errors import UsageError

DELIMITERS = ",;\t|"

Rows = dict[int, list[str]]

_ENCODINGS = ("utf-8", "windows-1252")


def read_text(path: Path) -> str:
    """Decode a file by its byte-order mark, else as UTF-8 if it is valid, else as Windows-1252."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    text = UnicodeDammit(data, user_encodings=_ENCODINGS).unicode_markup
    if text is None or "\0" in text:
        raise UsageError(f"{path} is not a text file. From a spreadsheet, save it as CSV UTF-8.")
    return re.sub("\r\n?", "\n", text).replace("\ufeff", "").replace("\x1a", "")


def split_rows(path: Path, text: str, delimiter: str) -> Rows:
    """The rows that are not blank, by the line on which they start, with their cells stripped."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows, line = {}, 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:  # a cell of more than 128 kB
        raise unclosed_quote(path, line) from error
    return rows


def unclosed_quote(path: Path, line: int) -> UsageError:
    """The error for a cell that swallows the rows below it."""
    return UsageError(
        f'{path}, line {line}: a cell runs on over later rows. Close or remove its opening ".'
    )


def cell_at(row: list[str], column: int) -> str:
    """The row's cell in this column, or an empty one if the row is shorter."""
    return row[column] if column < len(row) else ""


def column_headed(header: list[str], names: Sequence[str], among: Collection[int]) -> int | None:
    """The column with the earliest of these headings."""
    cells = ["_".join(cell.casefold().split()) for cell in header]
    found = (i for name in names for i, cell in enumerate(cells) if cell == name and i in among)
    return next(found, None)


def composed(name: str) -> str:
    """The name in Unicode NFC, since macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())
