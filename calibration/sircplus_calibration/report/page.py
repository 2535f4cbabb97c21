"""Fills a job's template. Every value is escaped, so names from users stay text.

A template is a list of sections, each a Jinja block. `base.html` or `document.html` lays them out
as a page that loads nothing and runs no script. `terminal.html` picks those that the command
prints, and the command leaves out elements of the class `page`.
"""

import base64
import io
from collections.abc import Callable
from functools import cache
from pathlib import PurePath

import jinja2
from markupsafe import Markup
from PIL import Image

from sircplus.arrays import Array
from sircplus.bundle.target_text import amount, cost_verdict, describe_target, target_options
from sircplus_calibration.evaluation.results import interval, percent, points
from sircplus_calibration.report import wording

_THUMBNAIL = (192, 192)


def render(
    template: str, *, terminal: bool = False, clean: Callable[[str], str] = str, **context: object
) -> str:
    """Return the page, or only the `terminal`'s sections. Each value passes through `clean`."""
    return _environment(clean).get_template(template).render(terminal=terminal, **context)


def _thumbnail_url(pixels: Array) -> str:
    picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    picture.thumbnail(_THUMBNAIL)
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=85)
    return _data_url(buffer.getvalue(), "image/jpeg")


def _data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@cache
def _environment(clean: Callable[[str], str]) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sircplus_calibration.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else clean(str(value)),
    )
    environment.filters.update(
        points=points,
        percent=percent,
        interval=interval,
        amount=amount,
        in_words=describe_target,
        as_options=target_options,
        data_url=_data_url,
        thumbnail_url=_thumbnail_url,
        file_name=lambda path: PurePath(path).name,
        number="{:,}".format,
        plain="{:g}".format,
    )
    parts = environment.get_template("parts.html").module
    environment.globals.update(parts=parts, wording=wording, cost_verdict=cost_verdict)
    return environment
