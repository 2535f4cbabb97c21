"""`sircplus evaluate`"""

from pathlib import Path
from typing import Annotated

import typer

from sircplus_cli import options
from sircplus_cli.options import option

EXAMPLE = "sircplus evaluate bundle --id test --ood strangers --ood noise --html report.html"

_RISK = "Risk"
_SCORES = "Compared scores (default: the bundle's settings; the served row never changes)"
_ODIN = "ODIN"


def evaluate(
    bundle: options.BundleArgument,
    id: Annotated[
        Path,
        option("Labelled images that calibration has not seen: folders, or a CSV.", None, "DATA"),
    ],
    ood: Annotated[
        list[Path] | None,
        option(
            "Images of no class; each subfolder is a set. `noise` is built in. May be repeated.",
            None,
            "DATA",
        ),
    ] = None,
    json: Annotated[Path | None, option("Write every figure here.", None, "FILE")] = None,
    html: Annotated[Path | None, option("Write the report here.", None, "FILE")] = None,
    fail_above: Annotated[
        float | None,
        option("Exit with 1 if the risk at the bundle's threshold is above this.", _RISK, "RISK"),
    ] = None,
    alpha: Annotated[
        float | None, option("The ID share of traffic. Default: 0.5; 1 without --ood.", _RISK)
    ] = None,
    beta: Annotated[
        float | None,
        option("The cost of an ID error; an OOD answer costs the rest of 1. Default: 0.5.", _RISK),
    ] = None,
    neighbours: Annotated[int | None, option("k, for knn.", _SCORES)] = None,
    top_m: Annotated[int | None, option("M, for GEN and top-M energy.", _SCORES)] = None,
    gamma: Annotated[float | None, option("γ, for GEN.", _SCORES)] = None,
    temperature: Annotated[float | None, option("Divides the logits in scores.", _SCORES)] = None,
    model: Annotated[
        str | None, option("The bundle's PyTorch model. Adds ODIN.", _ODIN, "SPEC")
    ] = None,
    checkpoint: Annotated[Path | None, option("Its fine-tuned weights.", _ODIN, "FILE")] = None,
    odin_temperature: Annotated[float | None, option("T. Default: 1000.", _ODIN)] = None,
    odin_epsilon: Annotated[float | None, option("ε. Default: 0.0014.", _ODIN)] = None,
    noise_images: Annotated[int | None, option("Images in the Noise set. Default: 1000.")] = None,
    device: options.DeviceOption = "auto",
    precision: options.ServedPrecision = "auto",
    ray_address: options.RayAddress = None,
    cache: options.Cache = None,
    max_unreadable: options.MaxUnreadable = None,
) -> None:
    """Measure what rejection buys on your images, and compare every score."""
    arguments = options.given(locals())

    import sircplus_calibration
    from sircplus_cli.output.evaluation_tables import print_evaluation

    evaluation = sircplus_calibration.evaluate(**arguments, progress=True)
    print_evaluation(evaluation)
    if evaluation.gate and not evaluation.gate.passed:
        raise typer.Exit(1)
