"""A member's graph in one precision, and its outputs for the table's images."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from sircplus.arrays import Array
from sircplus.backends.base import Backend, Precision
from sircplus.errors import UsageError
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.table import SYNTHETIC, Table
from sircplus_calibration.graph.network import Network
from sircplus_calibration.graph.precision import milliseconds_per_image


class DroppedError(UsageError):
    """Why a graph is not worth keeping. It stops the job only if the graph is needed."""


@dataclass(frozen=True)
class Graph:
    """`view` is set for an encoder that has its own view of each picture, which `probes` follow."""

    network: Network
    precision: Precision
    content: bytes
    probes: Array
    view: Preprocessing | None = None
    milliseconds: float = 0
    share_in_fp32: float = 0

    @classmethod
    def exact(
        cls, network: Network, probes: Array, backend: Backend, view: Preprocessing | None = None
    ) -> Self:
        """The network as it was exported."""
        return cls(network, "fp32", network.graph, probes, view).timed(backend)

    @property
    def title(self) -> str:
        return f"{self.network.name}, {self.precision}"

    def timed(self, backend: Backend) -> Self:
        """With the time that it takes for an image on this machine."""
        milliseconds = milliseconds_per_image(self.content, self.probes, backend)
        return replace(self, milliseconds=milliseconds)

    def viewing(self, extraction: Extraction) -> Extraction:
        """The extraction that gives this graph its view of each file."""
        return replace(extraction, second_view=self.view)

    def run(self, table: Table, extraction: Extraction, files: Features | None = None) -> Features:
        """Its outputs for each new row of the table. `files` has those for the paths, if known."""
        extraction, parts = self.viewing(extraction), [files] if files else []
        for name, rows in {"validation": table.validation, "outliers": table.outliers}.items():
            if not files and (paths := table.images[rows & table.new].tolist()):
                parts.append(extraction.collect(self.content, paths, f"{self.title}: {name}"))
        if made := table.images[(table.roles == SYNTHETIC) & table.new].tolist():
            pixels = np.stack([self._in_view(image) for image in made])
            title = f"{self.title}: synthetic outliers"
            parts.append(extraction.of_pixels(self.content, pixels, title))
        outputs = Features.join([*parts, extraction.run(self.content, self.probes)])
        if len(outputs) < table.new.sum() or not outputs.outputs.finite.all():
            raise DroppedError(f"{self.title} gives NaN or infinite outputs.")
        return outputs

    def _in_view(self, pixels: Array) -> Array:
        """The main model's pixels are cropped already, so an encoder gets all of them."""
        if self.view is None:
            return pixels
        whole = self.view.model_copy(update={"fit": "squash", "resize": self.view.size})
        return whole.apply(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
