"""Command-line options, from the declarations that Python's keywords come from too."""

import re
from collections.abc import Callable
from dataclasses import MISSING, fields
from fractions import Fraction
from inspect import Parameter, signature
from typing import Annotated, Any, get_args, get_origin

import typer

from sircplus_calibration.declaring import Help, help_of, with_parameters
from sircplus_calibration.option_groups import is_fit

_SERVE_PANELS = {"max": "Limits (for each worker)", "review": "Review folder"}


def offers(options: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command each field of a dataclass that has `Help`, in place of its `**keywords`."""
    offered = [
        _option(f.name, f.type, f.default if f.default_factory is MISSING else None, note)
        for f in fields(options)
        if (note := help_of(f))
    ]
    offered.sort(key=lambda option: option.default is not option.empty)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        *own, _ = signature(command).parameters.values()
        return with_parameters(command, [*own, *offered])

    return decorate


def serve_parameters() -> list[Any]:
    """Typer's parameters for the service's settings, which are too slow to import up front."""
    from sircplus_service.signals import on_hangup

    on_hangup(lambda: None)  # before the slow imports; the bundle is yet to be read anyway
    from sircplus_service.settings import Settings

    offered = []
    for name, field in Settings.model_fields.items():
        text = str(field.description)
        if field.is_required():
            argument = typer.Argument(metavar=field.title, help=text, envvar="SIRCPLUS_BUNDLE")
            offered.append(
                Parameter(name, Parameter.KEYWORD_ONLY, default=argument, annotation=str)
            )
        else:  # as text and without a default, so that a variable applies where none is given
            text += f" Default: {field.default}." if field.default else ""
            panel = _SERVE_PANELS.get(name.partition("_")[0])
            offered.append(_option(name, str, None, Help(text, field.title, panel)))
    app = typer.Typer(add_completion=False)
    app.command("serve")(with_parameters(lambda: None, offered))
    return typer.main.get_command(app).params


def _option(name: str, kind: Any, default: object, note: Help) -> Parameter:
    default = Parameter.empty if default is MISSING else default
    flag, parser = name.replace("_", "-"), _PARSERS.get(name)
    is_switch = default is None and _typed_as(kind) is bool  # on, off, or left open
    details = typer.Option(
        f"--{flag}/--no-{flag}" if is_switch else f"--{flag}",
        help=note.text,
        metavar=note.metavar,
        rich_help_panel=note.panel,
        show_default=bool(default),
        parser=parser,
    )
    annotation = Annotated[object if parser else _typed_as(kind), details]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _typed_as(kind: Any) -> Any:
    """Of the types that a field takes, the first is the one that a command line can give."""
    while get_origin(kind) is Annotated or type(None) in get_args(kind):
        kind = get_args(kind)[0]
    return str if kind is object else kind


def _size(text: str) -> int | tuple[int, int] | str:
    if is_fit(text):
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
