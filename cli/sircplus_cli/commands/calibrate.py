"""`sircplus calibrate`"""

import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import typer

from sircplus_cli import options
from sircplus_cli.options import SCORE_PANEL, option

EXAMPLE = "sircplus calibrate --model timm:resnet18 --checkpoint best.pt --val val --out bundle"

_INPUT = "Preprocessing (default: the model's own)"
_SPEED = "Speed"


def calibrate(
    model: Annotated[
        str, option("timm:NAME, torchvision:NAME, module:callable or an .onnx file.", None, "SPEC")
    ],
    val: Annotated[
        Path,
        option(
            "Images the model never trained on: class folders, or a CSV of path and label.",
            None,
            "DATA",
        ),
    ],
    out: options.Out,
    train: Annotated[
        Path | None, option("Training images, for the bank and the subspace.", None, "DATA")
    ] = None,
    checkpoint: Annotated[
        Path | None, option("Fine-tuned weights for the model.", None, "FILE")
    ] = None,
    classes: Annotated[
        Path | None, option("Class names in output order, one a line.", None, "FILE")
    ] = None,
    outliers: Annotated[
        Path | None, option("A few dozen examples of what should be refused.", None, "DATA")
    ] = None,
    recall: options.Recall = None,
    coverage: options.Coverage = None,
    max_error: options.MaxError = None,
    input_size: Annotated[str | None, option("224, or HEIGHTxWIDTH.", _INPUT, "SIZE")] = None,
    resize: Annotated[
        str | None,
        option("The shorter side before the centre crop; or squash; or pad.", _INPUT, "HOW"),
    ] = None,
    mean: Annotated[
        str | None, option("For example 0.485,0.456,0.406, or 0.", _INPUT, "VALUES")
    ] = None,
    std: Annotated[
        str | None, option("For example 0.229,0.224,0.225, or 1/255.", _INPUT, "VALUES")
    ] = None,
    channels: Annotated[int | None, option("1 or 3.", _INPUT)] = None,
    interpolation: Annotated[
        Literal["nearest", "bilinear", "bicubic", "lanczos"] | None, option("For resizing.", _INPUT)
    ] = None,
    bgr: Annotated[
        bool, typer.Option("--bgr", help="The model takes blue first.", rich_help_panel=_INPUT)
    ] = False,
    value_range: Annotated[
        tuple[float, float] | None,
        option("Black and white in grey images of over 8 bits.", _INPUT, "LOW HIGH"),
    ] = None,
    recipe: Annotated[
        Literal["tuned", "paper"] | None,
        option(
            "tuned (the default) fits SIRC+ to this model where that beats the paper.", SCORE_PANEL
        ),
    ] = None,
    score: Annotated[
        str | None, option("Serve this instead: msp, vim, entropy+knn, …", SCORE_PANEL, "NAME")
    ] = None,
    neighbours: Annotated[
        int | None, option("k, for knn. Default: up to 10, scaled to the bank.", SCORE_PANEL)
    ] = None,
    bank_size: Annotated[
        int | None, option("Rows in the bank. Default: 12500.", SCORE_PANEL)
    ] = None,
    top_m: options.TopM = None,
    gamma: options.Gamma = None,
    temperature: options.Temperature = None,
    precision: Annotated[
        options.Precision | None,
        option("auto (the default) adds int8 on a CPU, fp16 on a GPU, if quality holds.", _SPEED),
    ] = None,
    fast_model: Annotated[
        str | None, option("A small model that answers the easy images first.", _SPEED, "SPEC")
    ] = None,
    fast_checkpoint: Annotated[
        Path | None, option("Its fine-tuned weights.", _SPEED, "FILE")
    ] = None,
    device: options.DeviceOption = "auto",
    ray_address: options.RayAddress = None,
    cache: options.Cache = None,
    max_unreadable: options.MaxUnreadable = None,
) -> None:
    """Fit SIRC+ and its threshold for a model, and write the bundle."""
    arguments = options.given(locals())
    for name, parse, form in (
        ("input_size", _size, "224, or HEIGHTxWIDTH without the channels"),
        ("resize", _size, "the shorter side before the crop, such as 256; or squash; or pad"),
        ("mean", _levels, "numbers separated by commas, such as 0.485,0.456,0.406"),
        ("std", _levels, "numbers separated by commas, such as 0.229,0.224,0.225"),
    ):
        if name in arguments:
            try:
                arguments[name] = parse(arguments[name])
            except (ValueError, ZeroDivisionError) as error:
                hint = f"--{name.replace('_', '-')}"
                raise typer.BadParameter(
                    f"cannot read {arguments[name]!r}. Write {form}.", param_hint=hint
                ) from error

    import sircplus_calibration
    from sircplus_cli.output.summary import print_summary

    print_summary(sircplus_calibration.calibrate(**arguments, progress=True), out, written=True)


def _size(text: str) -> int | tuple[int, int] | str:
    if text in ("squash", "pad"):
        return text
    if text.isdecimal():
        return int(text)
    height, width = map(int, re.split(r"[x×,\s]+", text.strip().lower()))
    return height, width


def _levels(text: str) -> list[float]:
    return [float(Fraction(value)) for value in re.split(r"[,\s]+", text.strip("[]() "))]
