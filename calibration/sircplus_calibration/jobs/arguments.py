"""From a job's Python arguments to its checked options."""

import functools
import inspect
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_type_hints

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ArgsKwargs

from sircplus.bundle.reading import read_manifest
from sircplus.errors import UsageError, check_local, describe
from sircplus_calibration.data.in_memory import as_sources, is_path
from sircplus_calibration.declaring import DATA, AnyPaths, help_of, with_parameters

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
            with _checked(options, args, keywords) as checked:
                return job(checked)

        return with_parameters(run, inspect.signature(options).parameters.values())

    return decorate


@contextmanager
def _checked(options: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Iterator[Any]:
    """Validate the arguments. Images that are given in memory are files until the job ends."""
    kinds, in_memory = get_type_hints(options), {}
    for field in fields(options):
        name, value, note = field.name, keywords.get(field.name), help_of(field)
        if kinds[name] in (AnyPaths, AnyPaths | None) and is_path(value):
            keywords[name] = [value]
        elif note and note.metavar == DATA and value is not None and not _are_paths(value):
            in_memory[name], keywords[name] = value, []
    try:
        checked = TypeAdapter(options).validate_python(ArgsKwargs(args, keywords))
    except ValidationError as error:
        raise UsageError(f"Invalid option: {describe(error)}.") from error
    for value in vars(checked).values():
        for path in value if isinstance(value, list) else [value]:
            if isinstance(path, Path):
                check_local(path)
    if not in_memory:
        yield checked
        return
    deep = _has_value_range(checked)
    with tempfile.TemporaryDirectory(prefix="sircplus-") as folder:
        files = {n: as_sources(v, Path(folder, n), keep_depth=deep) for n, v in in_memory.items()}
        yield replace(checked, **files)


def _are_paths(value: object) -> bool:
    return isinstance(value, list | tuple | set) and all(map(is_path, value))


def _has_value_range(options: Any) -> bool:
    """Whether the options, or else the job's bundles, say which grey values are black and white."""
    bundles = (getattr(options, name, None) for name in ("bundle", "old", "new"))
    stating = [read_manifest(bundle).preprocessing for bundle in bundles if bundle] or [options]
    return all(each.value_range is not None for each in stating)
