"""Showing users' text on a terminal without letting it act as markup or control codes."""

import codecs
import io
import sys
from typing import Any

from rich.console import Console

_PLAIN = {"×": "x", "–": "-", "−": "-", "…": "...", "≤": "<=", "≥": ">=", "→": "->", "±": "+-"}
_PLAIN |= {"α": "alpha", "β": "beta", "γ": "gamma", "ε": "epsilon", "μ": "mu", "σ": "sigma"}


def spell_plainly_where_needed() -> None:
    """Let the standard streams write a character that their encoding lacks in another way."""

    def plainly(error: Any) -> tuple[str, int]:
        parts = (_PLAIN.get(c) or ascii(c)[1:-1] for c in error.object[error.start : error.end])
        return "".join(parts), error.end

    codecs.register_error("sircplus.plainly", plainly)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="sircplus.plainly")


def printable(text: str) -> str:
    """The text, with control characters written as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def result_console() -> Console:
    """Standard output. Off a terminal it is wide, so that no table is cut."""
    width = None if sys.stdout.isatty() else 160
    return Console(markup=False, emoji=False, highlight=False, width=width)
