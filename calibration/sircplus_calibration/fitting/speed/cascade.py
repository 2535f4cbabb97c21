"""`--fast-model`: the networks that may go in front of the main one, and the time they save."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sircplus.errors import UsageError, first_line, needs_extra
from sircplus_calibration.fitting.context import Context
from sircplus_calibration.fitting.members.classifier import FittedClassifier, fit_classifier
from sircplus_calibration.fitting.members.encoder import Automatic, load_encoder
from sircplus_calibration.fitting.members.graph import Graph
from sircplus_calibration.fitting.members.lineup import Lineup, Lineups
from sircplus_calibration.fitting.speed.precision import Fidelity, faster_graph
from sircplus_calibration.fitting.thresholds.exit import exit_rows
from sircplus_calibration.fitting.thresholds.rules import RuleFit
from sircplus_calibration.graph.network import Network
from sircplus_calibration.inputs import Inputs, load_fast_model
from sircplus_calibration.options import CalibrateOptions
from sircplus_calibration.run_log import RunLog

_SMALL = "mobilenetv4_conv_small.e2400_r224_in1k"
# Each list has the quickest first.
CLASSIFIERS = [_SMALL, "efficientnet_lite0.ra_in1k"]
ENCODERS = [Automatic("--fast-checkpoint", _SMALL, side) for side in (128, 224)]

_LEAST_AGREEMENT = 0.25
# A weaker first stage only answers less, so it may drift far more than the main one.
_MAX_DRIFT = 0.05


def load_candidates(options: CalibrateOptions, inputs: Inputs, log: RunLog) -> list[Network]:
    """Load ImageNet classifiers or else encoders, early, so that a failed download costs little."""
    shared, given = inputs.preprocessing, options.fast_checkpoint
    with log.step("Loading the candidates for the fast model"):
        if not given and is_imagenet(inputs.classes.names, log):
            return [_classifier(name, options, inputs, log) for name in CLASSIFIERS]
        if inputs.train is None:
            raise UsageError(
                "--fast-model auto learns your classes from --train. Give some images there; they "
                "need no labels."
            )
        networks: dict[tuple[int, int], Network] = {}
        for automatic in ENCODERS:
            encoder = load_encoder(str(given or "auto"), automatic)
            size = encoder.preprocessing.size
            # Enlarging the main model's pixels would cost time and show nothing more.
            if not networks or (size not in networks and size[0] <= max(shared.size)):
                name = f"{encoder.name} at {size[0]} px"
                networks[size] = replace(encoder.network(shared), name=name)
        return list(networks.values())


def is_imagenet(names: Sequence[str], log: RunLog) -> bool:
    """Whether every output is named as ImageNet's is. --val may not show one that differs."""
    with needs_extra("torch", "--fast-model auto"):
        from timm.data import ImageNetInfo
    info: Any = ImageNetInfo()
    if len(names) != info.num_classes():
        return False
    others = []
    for index, name in enumerate(names):
        usual = [info.index_to_label_name(index), *info.index_to_description(index).split(",")]
        if not any(_letters(each) in _letters(name) for each in usual):
            others.append(name)
    if 0 < len(others) < len(names) / 2:
        log.note(
            f"{len(others)} class(es), such as {others[0]!r}, are not named as ImageNet's are at "
            f"their place, so --fast-model auto learns from --train. If they are the same, give "
            f"--fast-model timm:{_SMALL}."
        )
    return not others


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _classifier(name: str, options: CalibrateOptions, inputs: Inputs, log: RunLog) -> Network:
    published = replace(options, fast_model=f"timm:{name}")
    try:
        return load_fast_model(published, inputs.main, inputs.preprocessing, log)
    except UsageError as error:
        cause = first_line(error.__cause__ or error).rstrip(".")
        raise UsageError(
            f"--fast-model auto cannot load timm/{name}: {cause}. To work offline, give "
            f"--fast-model timm:{_SMALL}, and that model's weights as --fast-checkpoint."
        ) from error


def given_cascades(context: Context, network: Network, lineups: Lineups) -> Lineups:
    """Put the network in front of each lineup, in that lineup's precision or else in fp32."""
    main = lineups["fp32"].main
    graph = Graph.exact(network, main.graph.probes, context.extraction.backend)
    exact = _fit_first_stage(context, graph, main)
    return {name: _quickest(context, exact, lineup) for name, lineup in lineups.items()}


def cascade_milliseconds(context: Context, cascade: Lineup) -> float:
    """The networks' time for an average image."""
    rows, (first, main) = context.table.rows, (s.graph.milliseconds for s in cascade.stages)
    fit = RuleFit(cascade.scored(), rows, context.target)
    if fit.exit_confidence is None:
        return main
    passed_on = fit.columns[0]["confidence"][exit_rows(rows, context.target)] < fit.exit_confidence
    return first + float(passed_on.mean()) * main


def _fit_first_stage(context: Context, graph: Graph, main: FittedClassifier) -> FittedClassifier:
    outputs = graph.run(context.table, context.extraction)
    agreement = (outputs.predicted == main.columns["predicted"])[context.table.validation].mean()
    if agreement < _LEAST_AGREEMENT:
        raise UsageError(
            f"--fast-model agrees with --model on only {agreement:.0%} of --val. Both must have "
            "the same classes in the same order."
        )
    return fit_classifier(context, graph, outputs)


def _quickest(context: Context, exact: FittedClassifier, lineup: Lineup) -> Lineup:
    milliseconds, main = partial(cascade_milliseconds, context), lineup.main.graph
    cascade = lineup.behind(exact)
    if main.precision != "fp32":
        try:
            fidelity = Fidelity(exact.top[0], _MAX_DRIFT)
            graph = faster_graph(context, exact.graph, main.precision, fidelity)
            faster = lineup.behind(_fit_first_stage(context, graph, lineup.main))
            cascade = min(faster, cascade, key=milliseconds)
        except UsageError as reason:
            context.log.note(f"The fast model stays in fp32. {reason}")
    if milliseconds(cascade) >= main.milliseconds:
        context.log.warn(
            f"In {main.precision}, the fast model cannot answer enough images to save time. "
            "Calibrate without --fast-model, or try another one."
        )
    return cascade
