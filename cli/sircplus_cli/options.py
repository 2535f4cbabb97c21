"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

Precision = Literal["auto", "fp32", "fp16", "int8"]


def option(text: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, metavar=metavar, show_default=False)


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Defaults live with the code that uses them, so options left out are not passed on."""
    return {name: value for name, value in arguments.items() if value is not None}


BundleArgument = Annotated[
    Path,
    typer.Argument(metavar="BUNDLE", help="A folder written by `calibrate`.", show_default=False),
]
Out = Annotated[
    Path, option("The bundle to write. An earlier bundle there is replaced.", None, "BUNDLE")
]
DeviceOption = Annotated[
    str, typer.Option(help="auto takes a GPU if one works. Or cpu, cuda, cuda:N.", metavar="DEVICE")
]
ServedPrecision = Annotated[
    Precision, typer.Option(help="auto takes the bundle's fastest variant that passes its probes.")
]
RayAddress = Annotated[
    str | None,
    option("Spread the images over this Ray cluster; `local` starts one here.", None, "ADDRESS"),
]

_TARGET = "Target (one of these)"
Recall = Annotated[
    float | None,
    option("Accept this share of correctly classified images. Default: 0.95.", _TARGET),
]
Coverage = Annotated[
    float | None, option("Accept this share of all images. Needs no labels.", _TARGET)
]
MaxError = Annotated[
    float | None,
    option("At most this share of accepted images is wrong, with 95% confidence.", _TARGET),
]

SCORE_PANEL = "Scores"
TopM = Annotated[int | None, option("M, for GEN and top-M energy. Default: 100.", SCORE_PANEL)]
Gamma = Annotated[float | None, option("γ, for GEN. Default: 0.1.", SCORE_PANEL)]
Temperature = Annotated[
    float | None, option("Divides the logits in scores. Default: 1.", SCORE_PANEL)
]
Cache = Annotated[
    Path | None,
    option("Where features are kept for a rerun. Default: the user's cache.", None, "FOLDER"),
]
MaxUnreadable = Annotated[
    float | None, option("Stop if more than this share of a set is unreadable. Default: 0.05.")
]
