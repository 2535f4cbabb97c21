"""The entry point."""

import functools
import logging
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer
import typer.core

from sircplus_cli.commands import (
    audit,
    calibrate,
    compare,
    demo,
    evaluate,
    inspect,
    predict,
    recalibrate,
    retarget,
    serve,
)
from sircplus_cli.output.terminal import printable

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


class _Command(typer.core.TyperCommand):
    """Says why there are words left over, which the parser's own message does not."""

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if self.name == "serve":
            self.params = serve.parameters()
        if extra := super().parse_args(ctx, args):
            ctx.fail(
                f"Unexpected: {' '.join(extra[:3])}. Join a list with commas and no spaces, put "
                "quotes around a path with spaces, and give a folder instead of a pattern."
            )
        return extra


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
        from sircplus.process import claim_process

        claim_process()
        try:
            command(**arguments)
        except BrokenPipeError:
            raise  # typer exits quietly, as a reader like `head` expects
        except (SircplusError, OSError) as error:
            lines = map(printable, str(error).splitlines())
            typer.echo("Error: " + "\n".join(lines), err=True)
            raise typer.Exit(2) from error

    app.command(cls=_Command, epilog=f"Example: {example}")(run)


_FIRST_STEPS = (demo, calibrate, serve, predict, evaluate, inspect, retarget)
for _module in (*_FIRST_STEPS, audit, recalibrate, compare):
    _register(getattr(_module, _module.__name__.rpartition(".")[2]), _module.EXAMPLE)


def main() -> None:
    """Run the `sircplus` command."""
    app(prog_name="sircplus")
