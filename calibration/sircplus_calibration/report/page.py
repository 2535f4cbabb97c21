"""Filling a template. Everything is escaped, so names from users stay text."""

import base64
import io
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

import jinja2
from PIL import Image

from sircplus.arrays import Array
from sircplus.bundle.manifest import Manifest
from sircplus.bundle.target_text import amount, describe_target, target_options
from sircplus_calibration.evaluation import formatting
from sircplus_calibration.evaluation.outcomes import Outcomes
from sircplus_calibration.evaluation.results import ClassFigures
from sircplus_calibration.fitting.thresholds.operating_point import rate
from sircplus_calibration.report.headline import headline_figures

_CLASSES_SHOWN = 10
_THUMBNAIL = (192, 192)
# With fewer images, chance alone would make some of many classes look shut out.
_FEWEST_TO_JUDGE_A_CLASS = 5


def render(
    template: str,
    manifest: Manifest,
    outcomes: Outcomes,
    classes: Sequence[ClassFigures],
    **context: object,
) -> str:
    """A report, from the figures that both reports share and its own `context`."""
    judged = [figures for figures in classes if figures.images >= _FEWEST_TO_JUDGE_A_CLASS]
    return (
        _environment()
        .get_template(template)
        .render(
            manifest=manifest,
            target=describe_target(manifest.target, manifest.classes),
            point=outcomes.point,
            recipe=manifest.variants(outcomes.point)[-1].recipe,
            labelled=outcomes.labelled,
            images=int(outcomes.inside.sum()),
            has_ood=not outcomes.inside.all(),
            accepted_error=rate(~outcomes.correct[outcomes.inside & outcomes.decisions.accepted]),
            headline=headline_figures(outcomes),
            classes=classes,
            rejected_most=[figures for figures in classes[:_CLASSES_SHOWN] if figures.rejected],
            shut_out=[figures for figures in judged if 2 * figures.rejected > figures.images],
            classes_are_small=2 * len(judged) < len(classes),
            version=version("sircplus"),
            **context,
        )
    )


def fill(template: str, **context: object) -> str:
    """A report that is not about one bundle."""
    return _environment().get_template(template).render(**context)


def thumbnail(pixels: Array) -> bytes:
    """A small JPEG of a network's input."""
    picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    picture.thumbnail(_THUMBNAIL)
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def _data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sircplus_calibration.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    environment.filters.update(
        points=formatting.points,
        percent=formatting.percent,
        interval=formatting.interval,
        verdict=formatting.verdict,
        amount=amount,
        as_options=target_options,
        data_url=_data_url,
        number="{:,}".format,
        plain="{:g}".format,
    )
    return environment
