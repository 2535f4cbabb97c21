"""From a job's Python arguments to its checked options."""

import functools
import inspect
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args, get_type_hints

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ArgsKwargs

from sircplus.errors import UsageError, describe
from sircplus_calibration.data.in_memory import as_sources
from sircplus_calibration.declaring import DATA, AnyPaths, Help

Keywords = ParamSpec("Keywords")
Given = TypeVar("Given")
Result = TypeVar("Result")


def takes(
    options: Callable[Keywords, Given],
) -> Callable[[Callable[[Given], Result]], Callable[Keywords, Result]]:
    """Give a job the fields of a dataclass as its own arguments. It receives them checked."""

    def decorate(job: Callable[[Given], Result]) -> Callable[Keywords, Result]:
        @functools.wraps(job)
        def run(*args: Keywords.args, **keywords: Keywords.kwargs) -> Result:
            with ExitStack() as stack:
                return job(_with_data(options, args, keywords, stack))

        returns = inspect.signature(job).return_annotation
        vars(run)["__signature__"] = inspect.signature(options).replace(return_annotation=returns)
        return run

    return decorate


def _with_data(
    options: Any, args: tuple[Any, ...], keywords: dict[str, Any], stack: ExitStack
) -> Any:
    """An option that takes `DATA` may be given images in memory. They are files during the job."""
    held = {
        field.name: value
        for field in fields(options)
        if any(isinstance(note, Help) and note.metavar == DATA for note in get_args(field.type))
        and not _are_paths(value := keywords.get(field.name))
    }
    checked = _checked(options, args, keywords | {name: [] for name in held})
    if not held:
        return checked
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sircplus-")))
    deep = checked.has_value_range()
    sources = {n: as_sources(value, folder / n, keep_depth=deep) for n, value in held.items()}
    return replace(checked, **sources)


def _are_paths(value: object) -> bool:
    parts = value if isinstance(value, list | tuple | set) else [value]
    return value is None or all(isinstance(part, str | os.PathLike) for part in parts)


def _checked(options: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    for name, kind in get_type_hints(options).items():
        if kind in (AnyPaths, AnyPaths | None) and isinstance(
            keywords.get(name), str | os.PathLike
        ):
            keywords[name] = [keywords[name]]
    try:
        return TypeAdapter(options).validate_python(ArgsKwargs(args, keywords))
    except ValidationError as error:
        raise UsageError(f"Invalid option: {describe(error)}.") from error
