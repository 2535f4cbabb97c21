"""How an option is declared once, for Python's keywords and for the command line alike.

`sircplus --help` reads the declarations, so this file and `options.py` import nothing slow.
"""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, get_type_hints

Keywords = ParamSpec("Keywords")
Given = TypeVar("Given")
Result = TypeVar("Result")

if TYPE_CHECKING:  # A caller may pass text too, and one path for several. A job gets these types.
    AnyPath = Path | Any
    AnyPaths = list[Path] | Any
else:
    AnyPath, AnyPaths = Path, list[Path]


@dataclass(frozen=True)
class Help:
    """Makes a field an option of the command. A default other than None is shown beside it."""

    text: str
    metavar: str | None = None
    panel: str | None = None


def takes(
    options: Callable[Keywords, Given],
) -> Callable[[Callable[[Given], Result]], Callable[Keywords, Result]]:
    """Give a job the fields of a dataclass as its own arguments. It receives them checked."""

    def decorate(job: Callable[[Given], Result]) -> Callable[Keywords, Result]:
        @functools.wraps(job)
        def run(*args: Keywords.args, **keywords: Keywords.kwargs) -> Result:
            return job(_checked(options, args, keywords))

        returns = inspect.signature(job).return_annotation
        vars(run)["__signature__"] = inspect.signature(options).replace(return_annotation=returns)
        return run

    return decorate


def _checked(options: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    from pydantic import TypeAdapter, ValidationError
    from pydantic_core import ArgsKwargs

    from sircplus.errors import UsageError, describe

    for name, kind in get_type_hints(options).items():
        if kind in (AnyPaths, AnyPaths | None) and isinstance(
            keywords.get(name), str | os.PathLike
        ):
            keywords[name] = [keywords[name]]
    try:
        return TypeAdapter(options).validate_python(ArgsKwargs(args, keywords))
    except ValidationError as error:
        raise UsageError(f"Invalid option: {describe(error)}.") from error
