"""`sircplus inspect`"""

from typing import Annotated

import typer

from sircplus_cli import options

EXAMPLE = "sircplus inspect bundle"


def inspect(
    bundle: options.BundleArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print the manifest.")] = False,
) -> None:
    """Check a bundle's files, and show what it holds and promises."""
    from sircplus.bundle.reading import Bundle
    from sircplus_cli.output.summary import print_summary

    opened = Bundle.open(bundle)
    if as_json:
        typer.echo(opened.manifest.model_dump_json(indent=2))
    else:
        print_summary(opened, bundle)
