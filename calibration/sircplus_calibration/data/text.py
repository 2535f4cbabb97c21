"""Text files as spreadsheets and editors save them."""

import csv
import io
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import chardet

from sircplus.errors import UsageError

DELIMITERS = ",;\t|"

Rows = dict[int, list[str]]

_CODE_PAGES = [f"cp{number}" for number in (850, 874, 932, 949, *range(1250, 1258))]
_CODE_PAGES += ["gb18030", "big5", "mac_roman"]


def read_text(path: Path) -> str:
    """Decode a file as UTF-16 by its byte-order mark, else as UTF-8, else as Windows-1252."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        text = "\0" if b"\0" in data else _as_western(path, data)
    if "\0" in text:
        raise UsageError(f"{path} is not a text file. From a spreadsheet, save it as CSV UTF-8.")
    return re.sub("\r\n?", "\n", text).replace("\ufeff", "").replace("\x1a", "")


def _as_western(path: Path, data: bytes) -> str:
    """Refuse text that reads far better in another code page. A few names cannot show which."""
    words = b" ".join(dict.fromkeys(w for w in re.split(rb"[\s,;/]+", data) if not w.isascii()))
    guesses = chardet.detect_all(words, ignore_threshold=True, include_encodings=_CODE_PAGES)
    likely = [g["encoding"] for g in guesses if 2 * g["confidence"] >= guesses[0]["confidence"]]
    with suppress(UnicodeDecodeError):
        if words.decode("cp1252") in (words.decode(name, "replace") for name in likely if name):
            return data.decode("cp1252")
    raise UsageError(
        f"{path} is not in UTF-8, and seems to be in {likely[0] or 'another encoding'}, so its "
        "names could be misread. Save it as UTF-8; from a spreadsheet, as CSV UTF-8."
    )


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
