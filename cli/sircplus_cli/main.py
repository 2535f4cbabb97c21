"""The entry point."""

import functools
import logging
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer
import typer.core

from sircplus_cli.commands import COMMANDS
from sircplus_cli.options import serve_parameters
from sircplus_cli.output.terminal import printable, spell_plainly_where_needed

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
    """Explains words that are left over, and loads the options of `serve` on demand."""

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if self.name == "serve":
            self.params = serve_parameters()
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
            # Defaults live with the code that uses them, so options left out are not passed on.
            command(**{name: value for name, value in arguments.items() if value is not None})
        except BrokenPipeError:
            raise  # typer exits quietly, as a reader like `head` expects
        except (SircplusError, OSError) as error:
            lines = map(printable, str(error).splitlines())
            typer.echo("Error: " + "\n".join(lines), err=True)
            raise typer.Exit(2) from error

    app.command(cls=_Command, epilog=f"Example: sircplus {command.__name__} {example}")(run)


for _command, _example in COMMANDS.items():
    _register(_command, _example)


def main() -> None:
    """Run the `sircplus` command."""
    spell_plainly_where_needed()
    app(prog_name="sircplus")
