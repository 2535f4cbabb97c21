"""The entry point."""

import functools
import logging
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from sircplus_cli.commands import calibrate, demo, evaluate, inspect, predict, retarget, serve
from sircplus_cli.terminal import printable

app = typer.Typer(
    help="Image classification that knows when not to answer.",
    epilog="Example: sircplus demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        return prefix + printable(record.getMessage())


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"sircplus {version('sircplus')}")
        raise typer.Exit


@app.callback()
def _start(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("sircplus").setLevel(logging.INFO)


def _register(command: Callable[..., None], example: str) -> None:
    @functools.wraps(command)
    def run(**arguments: object) -> None:
        from sircplus.errors import SircplusError
        from sircplus.runtime.hardware import claim_process

        claim_process()
        try:
            command(**arguments)
        except BrokenPipeError:
            raise  # typer exits quietly, as a reader like `head` expects
        except (SircplusError, OSError) as error:
            lines = map(printable, str(error).splitlines())
            typer.echo("Error: " + "\n".join(lines), err=True)
            raise typer.Exit(2) from error

    app.command(epilog=f"Example: {example}")(run)


for _module in (demo, calibrate, serve, predict, evaluate, inspect, retarget):
    _register(getattr(_module, _module.__name__.rpartition(".")[2]), _module.EXAMPLE)


def main() -> None:
    app(prog_name="sircplus")
