"""A target in words, and as the options that ask for it."""

import shlex
from collections.abc import Sequence

from sircplus.bundle.manifest import Target


def describe_target(target: Target, classes: Sequence[str]) -> str:
    """With the classes that it names."""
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
    """For a shell. A class whose name is not its own is given by number."""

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
