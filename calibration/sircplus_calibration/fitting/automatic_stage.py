"""`--fast-model auto`: a first stage from each candidate, and the one that saves most time."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import safetensors.numpy

from sircplus.arrays import Array
from sircplus.backends.base import Precision
from sircplus.bundle.manifest import Variant
from sircplus.bundle.stored_scores import StoredScores
from sircplus.scores import Parameters
from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus.statistics import Statistics
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.agreement import Leaders
from sircplus_calibration.fitting.automatic_head import (
    Headed,
    add_head,
    main_held_out_ranks,
    unflattered,
)
from sircplus_calibration.fitting.automatic_plan import Candidates
from sircplus_calibration.fitting.cascade import with_held_out_ranks
from sircplus_calibration.fitting.faster_variant import faster_graph
from sircplus_calibration.fitting.first_stage import cascade_milliseconds
from sircplus_calibration.fitting.recipes import fit_secondary
from sircplus_calibration.fitting.scoring import Scorer
from sircplus_calibration.fitting.sound_int8 import DroppedError, Fidelity
from sircplus_calibration.fitting.study import Graph, Study, exact_graph, validate
from sircplus_calibration.fitting.variant import FittedVariant, informed, stored_columns
from sircplus_calibration.graph.network import Network
from sircplus_calibration.run_log import RunLog

Lineups = dict[Precision, list[FittedVariant]]

# Scores of the logits alone need no statistics, and take next to no time.
_PRIMARY, _SECONDARY = "msp", "max_logit"
# Of the main model's time. A smaller saving may be the timer's noise, and is not worth a network.
_WORTH_KEEPING = 0.9


def automatic_cascades(
    study: Study, candidates: Candidates, lineups: Lineups, extraction: Extraction
) -> Lineups:
    """The candidate that is quickest in the precision that will be served, before every variant.

    If none saves time within the limits on quality, the lineups stay as they are.
    """
    (exact,), *_ = lineups.values()
    *_, (main,) = lineups.values()
    best, best_time = None, _WORTH_KEEPING * main.graph.milliseconds
    main_ranks = main_held_out_ranks(study, main, extraction) if candidates.need_heads else None
    for network in candidates.networks:
        # The next is about twice as slow, so it cannot win once the main model is so little used.
        if best and best_time < 2 * best[1].graph.milliseconds:
            break
        stages = _stages(study, network, main, main_ranks, extraction)
        for stage in stages:
            if (time := cascade_milliseconds(study, stage, main)) < best_time:
                best, best_time = (stages[0], stage), time
    if best is None:
        extraction.log.note(
            "--fast-model auto was dropped: no candidate answers enough images within the limits "
            "on quality to save time."
        )
        return lineups
    extraction.log.note(
        f"--fast-model auto chose {best[1].graph.title}. The networks take {best_time:.1f} ms for "
        f"an average image here, against {main.graph.milliseconds:.1f} ms without it."
    )
    return {exact.precision: [best[0], exact], main.precision: [best[1], main]}


def _stages(
    study: Study,
    network: Network,
    main: FittedVariant,
    main_ranks: Array | None,
    extraction: Extraction,
) -> list[FittedVariant]:
    """In fp32, and then in the main model's precision, as far as each can be made.

    `main_ranks` are given for an encoder, which needs a head.
    """
    stages: list[FittedVariant] = []

    def add_stage(graph: Graph) -> Fidelity:
        """Gives what a faster graph of the same network must keep to."""
        sets = _outputs(study, graph, main, extraction)
        if main_ranks is None:
            stages.append(_stage(study, graph, sets, main, None, extraction))
            return Fidelity(Leaders.of(sets["validation"]))
        headed = add_head(study, graph, sets, main, extraction)
        ranks = _held_out_ranks(study, headed, main_ranks, extraction.log)
        stages.append(_stage(study, headed.graph, headed.sets, main, ranks, extraction))
        return Fidelity(Leaders.of(headed.sets["validation"]), logits=headed.logits)

    with suppress(DroppedError):
        exact = exact_graph(network, "fast", study.probes, extraction.backend)
        fidelity = add_stage(exact)
        if main.precision != "fp32":
            add_stage(faster_graph(study, exact, fidelity, main.precision, extraction))
    return stages


def _held_out_ranks(study: Study, headed: Headed, main_ranks: Array, log: RunLog) -> Array:
    """To a head, a class that it has not learned is like a held-out one. But the main model knows
    it, so every early answer for it is a new mistake, which --val may be too small to show."""
    own, unlearned = headed.held_out_ranks, headed.unlearned
    if np.isnan(own).all():
        log.note("--fast-model auto needs a few images each of two classes or more in --train.")
        raise DroppedError
    if not len(unlearned):
        return np.column_stack([own, unflattered(main_ranks, own)])
    if headed.graph.precision == "fp32":
        log.note(
            f"{headed.graph.network.name} cannot learn {len(unlearned):,} class(es) from --train, "
            f"such as {study.inputs.classes.names[unlearned[0]]!r}, so it may answer far less. "
            "More images of them would help."
        )
    return np.column_stack([own, np.zeros_like(own)])


def _outputs(
    study: Study, graph: Graph, main: FittedVariant, extraction: Extraction
) -> dict[str, Features]:
    """By the parts of `StoredScores`, for the same images as the main model's."""
    assert study.synthetic is not None
    content, title = graph.content, graph.title
    validation = validate(study, graph, extraction)
    synthetic = extraction.of_pixels(
        content, study.synthetic.pixels, f"{title}: synthetic outliers"
    )
    examples = [study.inputs.outliers[at] for at in main.outlier_positions]
    sets = (
        {"unknown": extraction.collect(content, examples, f"{title}: outliers")} if examples else {}
    )
    complete = synthetic.outputs.finite.all() and len(sets.get("unknown", ())) == len(examples)
    if validation is None or not complete:
        raise DroppedError("Its outputs overflow.")
    return sets | {"validation": validation, "outliers": synthetic}


def _stage(
    study: Study,
    graph: Graph,
    sets: dict[str, Features],
    main: FittedVariant,
    ranks: Array | None,
    extraction: Extraction,
) -> FittedVariant:
    sets = sets | {"probes": extraction.run(graph.content, study.probes)}
    scorer = Scorer(Statistics(lambda group: {}), Parameters(), extraction.backend)
    tables = {n: scorer.table(rows.outputs, [_PRIMARY, _SECONDARY]) for n, rows in sets.items()}
    recipe = _recipe(tables["validation"].rows(~study.split.reserved), needs_head=ranks is not None)
    parts = {name: stored_columns(recipe, table) for name, table in tables.items()}
    scores = StoredScores(**parts if ranks is None else with_held_out_ranks(parts, ranks))
    stem = f"fast-{graph.precision}"
    variant = Variant(
        graph=f"{stem}.onnx", statistics={}, scores=f"{stem}.scores.safetensors", recipe=recipe
    )
    files = {variant.graph: graph.content, variant.scores: safetensors.numpy.save(scores.pack())}
    stage = replace(
        main, precision=graph.precision, variant=variant, scores=scores, graph=graph, files=files
    )
    return informed(stage, study.opinion, study) if study.opinion else stage


def _recipe(validation: ScoreTable, needs_head: bool) -> Recipe:
    """The top logit falls for unknown images, so it counts for all, and not only in the tail.

    A head's is its top vote, which falls with the distance from its bank, and counts most.
    """
    slope = 4 * float(validation.log_gap(_PRIMARY).std()) if needs_head else 1
    secondary = fit_secondary(_SECONDARY, validation[_SECONDARY], offset=-2, slope=slope or 1)
    return Recipe(primary=_PRIMARY, secondaries=(secondary,) if secondary else ())
