"""`sircplus serve`"""

from inspect import Parameter, Signature
from typing import Any

import typer

from sircplus_cli import options

EXAMPLE = "sircplus serve bundle --port 8080"

_PANELS = {"max": "Limits (for each worker)", "review": "Review folder"}


def parameters() -> list[Any]:
    """One for each of the service's settings, which take too long to import for every command."""
    from sircplus_service.signals import on_hangup

    on_hangup(lambda: None)  # before the slow imports; the bundle is yet to be read anyway
    from sircplus_service.settings import Settings

    def declared() -> None: ...

    signature = []
    for name, field in Settings.model_fields.items():
        shown: Any = typer.Argument(
            metavar=field.title, help=field.description, envvar="SIRCPLUS_BUNDLE"
        )
        if not field.is_required():
            text = f"{field.description}{f' Default: {field.default}.' if field.default else ''}"
            panel = _PANELS.get(name.partition("_")[0])
            flag = f"--{name.replace('_', '-')}"  # else some versions of typer take the metavar
            shown = typer.Option(None, flag, metavar=field.title, help=text, rich_help_panel=panel)
        signature.append(Parameter(name, Parameter.KEYWORD_ONLY, default=shown, annotation=str))
    vars(declared)["__signature__"] = Signature(signature)
    app = typer.Typer(add_completion=False)
    app.command()(declared)
    return typer.main.get_command(app).params


def serve(**arguments: str | None) -> None:
    """Serve a bundle over HTTP. Each option is also a variable, such as SIRCPLUS_PORT."""
    from pydantic import ValidationError

    from sircplus.errors import UsageError, describe
    from sircplus_service import server
    from sircplus_service.settings import Settings

    try:
        settings = Settings(**options.given(arguments))
    except ValidationError as error:
        raise UsageError(f"Invalid option or SIRCPLUS_ variable: {describe(error)}.") from None
    server.serve(settings)
