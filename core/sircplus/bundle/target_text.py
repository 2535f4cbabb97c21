"""A target and its cost in words, and the options that ask for it."""

import shlex
from collections.abc import Sequence

import numpy as np

from sircplus.bundle.manifest import Expected, Target


def describe_target(target: Target, classes: Sequence[str]) -> str:
    """Describe a target in words, with the names of the classes that it singles out."""
    parts = [str(target)]
    if prices := target.prices:
        parts += [f"saying {classes[i]} wrongly costs {c:g}" for i, c in prices.saying.items()]
        parts += [f"missing {classes[i]} costs {c:g}" for i, c in prices.missing.items()]
    if target.unknown_share:
        parts.append(f"{100 * target.unknown_share:g}% of traffic is of no class")
    if target.always_review:
        parts.append(f"always review {', '.join(classes[i] for i in target.always_review)}")
    return "; ".join(parts)


def target_options(target: Target, classes: Sequence[str]) -> str:
    """Return the shell options that ask for a target. A class with a shared name is a number."""

    def name(index: int) -> str:
        return classes[index] if classes.count(classes[index]) == 1 else str(index)

    words = [f"--{target.kind.replace('_', '-')}", f"{target.value:.12g}"]
    if prices := target.prices:
        words = ["--cost-wrong", f"{prices.wrong:.12g}", "--cost-review", f"{prices.review:.12g}"]
        for option, costs in (("--cost-saying", prices.saying), ("--cost-missing", prices.missing)):
            words += [word for i, c in costs.items() for word in (option, f"{name(i)}={c:.12g}")]
    if target.unknown_share:
        words += ["--unknown-share", f"{target.unknown_share:.12g}"]
    if target.kind in ("cost", "max_error") and not target.by_class:
        words.append("--one-threshold")
    words += [word for index in target.always_review for word in ("--always-review", name(index))]
    return shlex.join(words)


def amount(cost: float) -> str:
    """Format a cost to three digits, without an exponent."""
    return f"{cost:,.0f}" if cost >= 100 else np.format_float_positional(cost, 3, False, False, "-")


def cost_verdict(target: Target, expected: Expected) -> str | None:
    """Say how a cost target compares with having people review everything."""
    if not target.prices or not (cost := expected.cost):
        return None
    review = target.prices.review
    if expected.rejection_rate.value == 1:
        return (
            "No threshold beats reviewing everything at these costs, so the bundle rejects every "
            "validation image."
        )
    figures = (
        f"an image costs {amount(cost.value)} ({amount(cost.low)}–{amount(cost.high)}), and a "
        f"review {amount(review)}"
    )
    if cost.value >= review:
        return f"No threshold was found to beat reviewing everything: {figures}."
    if cost.high >= review:
        return f"It is not certain that this beats reviewing everything: {figures}."
    return f"This saves {1 - cost.value / review:.0%} against reviewing everything: {figures}."
