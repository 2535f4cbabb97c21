"""How an option is declared once, for Python's keywords and for the command line alike.

`sircplus --help` reads the declarations, so neither they nor this file import anything slow.
"""

from collections.abc import Callable, Iterable
from dataclasses import Field, dataclass
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

if TYPE_CHECKING:  # A caller may pass text too, and one path for several. A job gets these types.
    AnyPath = Path | Any
    AnyPaths = list[Path] | Any
else:
    AnyPath, AnyPaths = Path, list[Path]

DATA = "DATA"

Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(frozen=True)
class Help:
    """Makes a field an option of the command. A default other than None is shown beside it."""

    text: str
    metavar: str | None = None
    panel: str | None = None


def help_of(field: Field[Any]) -> Help | None:
    """A field's `Help`. One without it is a keyword in Python only."""
    return next((note for note in get_args(field.type) if isinstance(note, Help)), None)


def with_parameters(function: Function, parameters: Iterable[Parameter]) -> Function:
    """Make a function that takes `**keywords` show these parameters to typer and to `help`."""
    vars(function)["__signature__"] = signature(function).replace(parameters=list(parameters))
    return function
