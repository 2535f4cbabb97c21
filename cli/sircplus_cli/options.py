"""Command-line options, from the declarations that Python's keywords come from too."""

import inspect
import re
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from sircplus_calibration.declaring import Help

Command = Callable[..., None]

BundleArgument = Annotated[
    Path,
    typer.Argument(metavar="BUNDLE", help="A folder written by `calibrate`.", show_default=False),
]


def option(text: str, panel: str | None = None, metavar: str | None = None) -> Any:
    """An option that only a command has. Its help says what the default is."""
    return typer.Option(help=text, rich_help_panel=panel, metavar=metavar, show_default=False)


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Defaults live with the code that uses them, so options left out are not passed on."""
    return {name: value for name, value in arguments.items() if value is not None}


def offers(options: Any) -> Callable[[Command], Command]:
    """Give a command each field of a dataclass that has `Help`, in place of its `**keywords`."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        offered = [
            _parameter(field, note)
            for field in fields(options)
            for note in get_args(field.type)
            if isinstance(note, Help)
        ]
        offered.sort(key=lambda parameter: parameter.default is not parameter.empty)
        vars(command)["__signature__"] = inspect.Signature([*own, *offered])
        command.__annotations__ = {each.name: each.annotation for each in (*own, *offered)}
        return command

    return decorate


def _parameter(field: Field[Any], note: Help) -> inspect.Parameter:
    default = field.default
    if default is MISSING:
        default = inspect.Parameter.empty if field.default_factory is MISSING else None
    parser = _PARSERS.get(field.name)
    name = field.name.replace("_", "-")
    is_switch = default is None and _typed_as(field.type) is bool  # on, off, or left open
    details = typer.Option(
        f"--{name}/--no-{name}" if is_switch else f"--{name}",
        help=note.text,
        metavar=note.metavar,
        rich_help_panel=note.panel,
        show_default=bool(default),
        parser=parser,
    )
    annotation = Annotated[object if parser else _typed_as(field.type), details]  # type: ignore[valid-type]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(field.name, kind, default=default, annotation=annotation)


def _typed_as(kind: Any) -> Any:
    """Of the types that a field takes, the first is the one that a command line can give."""
    while get_origin(kind) is Annotated or type(None) in get_args(kind):
        kind = get_args(kind)[0]
    return str if kind is object else kind


def _size(text: str) -> int | tuple[int, int] | str:
    if text in ("squash", "pad"):
        return text
    if text.isdecimal():
        return int(text)
    height, width = map(int, re.split(r"[x×,\s]+", text.strip().lower()))
    return height, width


def _levels(text: str) -> list[float]:
    return [float(Fraction(value)) for value in re.split(r"[,\s]+", text.strip("[]() "))]


def _parser(parse: Callable[[str], object], form: str) -> Callable[[str], object]:
    def parser(text: str) -> object:
        try:
            return parse(text)
        except (ValueError, ZeroDivisionError) as error:
            raise typer.BadParameter(f"cannot read {text!r}. Write {form}.") from error

    return parser


_PARSERS = {
    "input_size": _parser(_size, "224, or HEIGHTxWIDTH without the channels"),
    "resize": _parser(_size, "the shorter side before the crop, such as 256; or squash; or pad"),
    "mean": _parser(_levels, "numbers separated by commas, such as 0.485,0.456,0.406"),
    "std": _parser(_levels, "numbers separated by commas, such as 0.229,0.224,0.225"),
}
