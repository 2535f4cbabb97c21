"""How an option is declared once, for Python's keywords and for the command line alike.

`sircplus --help` reads the declarations, so neither they nor this file import anything slow.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # A caller may pass text too, and one path for several. A job gets these types.
    AnyPath = Path | Any
    AnyPaths = list[Path] | Any
else:
    AnyPath, AnyPaths = Path, list[Path]

DATA = "DATA"


@dataclass(frozen=True)
class Help:
    """Makes a field an option of the command. A default other than None is shown beside it."""

    text: str
    metavar: str | None = None
    panel: str | None = None
