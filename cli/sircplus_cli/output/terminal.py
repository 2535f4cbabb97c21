"""Showing users' text on a terminal without letting it act as markup or control codes."""

import sys

from rich.console import Console


def printable(text: str) -> str:
    """The text, with control characters written as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def result_console() -> Console:
    """Standard output. Off a terminal it is wide, so that no table is cut."""
    width = None if sys.stdout.isatty() else 160
    return Console(markup=False, emoji=False, highlight=False, width=width)
