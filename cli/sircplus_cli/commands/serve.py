"""`sircplus serve`"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sircplus_cli import options
from sircplus_cli.options import option

EXAMPLE = "sircplus serve bundle --port 8080"

_LIMITS = "Limits (for each worker)"
_REVIEW = "Review folder"


def serve(
    bundle: Annotated[
        Path,
        typer.Argument(
            metavar="BUNDLE", envvar="SIRCPLUS_BUNDLE", help="A folder written by `calibrate`."
        ),
    ],
    host: Annotated[str | None, option("Default: 127.0.0.1, this machine only.")] = None,
    port: Annotated[int | None, option("Default: 8080.")] = None,
    device: Annotated[
        str | None,
        option(
            "cpu, or cuda or cuda:N, which fail unless a GPU works. Default: auto.",
            None,
            "DEVICE",
        ),
    ] = None,
    precision: Annotated[
        options.Precision | None, option("Default: auto, the fastest that passes its probes.")
    ] = None,
    workers: Annotated[
        int | None, option("Processes, each with its own model. Default: 1.")
    ] = None,
    threads: Annotated[
        int | None, option("For each worker. Default: its share of the CPU quota.")
    ] = None,
    api_keys: Annotated[
        str | None,
        option("Keys to require, separated by commas. Prefer the variable.", None, "KEYS"),
    ] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"] | None,
        option("Default: info, a line a request."),
    ] = None,
    samples: Annotated[
        Path | None, option("Images for the page at / to offer. They need no key.", None, "FOLDER")
    ] = None,
    reload_interval: Annotated[
        float | None,
        option("Seconds between looks for a new bundle; 0 for SIGHUP only. Default: 1."),
    ] = None,
    max_body_mb: Annotated[
        float | None, option("One request's body. Default: 200.", _LIMITS)
    ] = None,
    max_pixels: Annotated[int | None, option("In one image. Default: 120000000.", _LIMITS)] = None,
    max_batch_images: Annotated[
        int | None, option("In one request. Default: 128.", _LIMITS)
    ] = None,
    max_queue: Annotated[
        int | None, option("Images not yet answered. Default: 256.", _LIMITS)
    ] = None,
    max_decode_mb: Annotated[
        float | None, option("Memory of decodes in flight. Default: 1536 + 256 a thread.", _LIMITS)
    ] = None,
    max_upload_mb: Annotated[
        float | None, option("All bodies in flight. Default: 2048.", _LIMITS)
    ] = None,
    request_timeout: Annotated[
        float | None, option("Seconds for one request. Default: 60.", _LIMITS)
    ] = None,
    review_folder: Annotated[
        Path | None,
        option("Keep a sample of images here. By default none is stored.", _REVIEW, "FOLDER"),
    ] = None,
    review_max_mb: Annotated[float | None, option("Its size. Default: 1024.", _REVIEW)] = None,
    review_rejected: Annotated[
        float | None, option("Share of rejected images. Default: 0.25.", _REVIEW)
    ] = None,
    review_accepted: Annotated[
        float | None, option("Share of accepted images. Default: 0.02.", _REVIEW)
    ] = None,
) -> None:
    """Serve a bundle over HTTP. Each option is also a variable, such as SIRCPLUS_PORT."""
    arguments = options.given(locals())

    from pydantic import ValidationError

    from sircplus.errors import UsageError, describe
    from sircplus_service import server
    from sircplus_service.settings import Settings

    try:
        settings = Settings(**arguments)
    except ValidationError as error:
        raise UsageError(f"Invalid option or SIRCPLUS_ variable: {describe(error)}.") from None
    server.serve(settings)
