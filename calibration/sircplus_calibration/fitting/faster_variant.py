"""Building a variant in lower precision, and keeping it only if it costs no real quality."""

from dataclasses import dataclass, field

import numpy as np

from sircplus.backends.base import Precision
from sircplus.bundle.manifest import Target
from sircplus.decision import decide
from sircplus.errors import UsageError
from sircplus_calibration.fitting.operating_point import fit_operating_point
from sircplus_calibration.fitting.variant import FittedVariant, VariantFitter
from sircplus_calibration.graph.network import Network
from sircplus_calibration.graph.precision import in_precision, milliseconds_per_image

MAX_LOSS = 0.01
# Below this, handling the request takes far longer than the network does.
_SMALLEST_GRAPH_BYTES = 1 << 20
_RANGE_IMAGES = 100


class _DroppedError(Exception):
    """Why a variant is not worth keeping."""


@dataclass
class FasterVariants:
    """`milliseconds` collects the time per image of every graph that is kept, by its file."""

    fitter: VariantFitter
    target: Target
    milliseconds: dict[str, float] = field(default_factory=dict)

    @property
    def precision(self) -> Precision | None:
        """The one to try beside fp32."""
        choice = self.fitter.options.precision
        if choice != "auto":
            return None if choice == "fp32" else choice
        if len(self.fitter.inputs.main.graph) < _SMALLEST_GRAPH_BYTES:
            return None
        return self.fitter.extraction.workers.backend.precisions[0]

    def time(self, fitted: FittedVariant) -> None:
        self.milliseconds[fitted.variant.graph] = self._time(fitted.graph)

    def of_main(self, exact: FittedVariant, precision: Precision) -> FittedVariant | None:
        try:
            faster = self._build(self.fitter.inputs.main, exact, precision, MAX_LOSS)
            loss = self._accepted_and_wrong(faster, exact) - self._accepted_and_wrong(exact, exact)
            _check_loss("accepts and gets wrong {:.1f} points more of the images", loss, MAX_LOSS)
        except (_DroppedError, UsageError) as reason:
            self.fitter.log.warn(f"{precision} was dropped, so fp32 is served. {reason}")
            return None
        return faster

    def of_fast(self, network: Network, exact: FittedVariant, main: FittedVariant) -> FittedVariant:
        """A weaker first stage only answers less, so the quicker cascade as a whole is kept."""
        try:
            faster = self._build(network, exact, main.precision, max_loss=0.1)
            return min(faster, exact, key=lambda first: self.cascade_milliseconds(first, main))
        except (_DroppedError, UsageError) as reason:
            self.fitter.log.note(f"The fast model stays in fp32. {reason}")
            return exact

    def cascade_milliseconds(self, first: FittedVariant, main: FittedVariant) -> float:
        point = fit_operating_point([first, main], self.fitter.rows, self.target)
        return point.mean_time([self.milliseconds[stage.variant.graph] for stage in (first, main)])

    def _build(
        self, network: Network, exact: FittedVariant, precision: Precision, max_loss: float
    ) -> FittedVariant:
        fitter = self.fitter
        samples = fitter.sample_pixels[:_RANGE_IMAGES]
        try:
            with fitter.log.step(f"{network.name}: converting to {precision}"):
                graph = in_precision(network, precision, samples)
                milliseconds = self._time(graph)
        except Exception as error:  # the converters raise anything on graphs they do not expect
            raise _DroppedError(f"The conversion failed ({type(error).__name__}).") from error
        if (
            fitter.options.precision == "auto"
            and milliseconds >= self.milliseconds[exact.variant.graph]
        ):
            raise _DroppedError("It is no faster on this machine.")
        validation = fitter.validate(network, graph, precision)
        if validation is None:
            raise _DroppedError("Its outputs overflow.")
        if fitter.rows.labelled:
            before, after = exact.scores.validation["predicted"], validation.predicted
            loss = float(fitter.rows.correct(before).mean() - fitter.rows.correct(after).mean())
            _check_loss("is {:.1f} points less accurate on --val", loss, max_loss)
        fitted = fitter.fit(network, graph, precision, validation)
        self.milliseconds[fitted.variant.graph] = milliseconds
        return fitted

    def _accepted_and_wrong(self, fitted: FittedVariant, exact: FittedVariant) -> float:
        """Without labels, an answer counts as wrong where it is not fp32's."""
        rows = self.fitter.rows
        point = fit_operating_point([fitted], rows, self.target, precisions_tried=2)
        decisions = decide([fitted.scores.validation], point.threshold, None)
        truth = rows.labels if rows.labelled else exact.scores.validation["predicted"]
        return float(np.mean(decisions.accepted & (decisions.predicted != truth)))

    def _time(self, graph: bytes) -> float:
        backend = self.fitter.extraction.workers.backend
        return milliseconds_per_image(graph, self.fitter.probes, backend)


def _check_loss(finding: str, loss: float, limit: float) -> None:
    if loss > limit + 1e-9:
        raise _DroppedError(f"It {finding.format(100 * loss)}; the limit is {100 * limit:g}.")
