"""From the options to the target."""

import difflib
import math
from collections.abc import Mapping, Sequence

from sircplus.bundle.manifest import Manifest, Prices, Target
from sircplus.errors import UsageError
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.option_groups import (
    DEFAULT_RECALL,
    CostOptions,
    NewTargetOptions,
    TargetOptions,
)

_DEFAULT = Target(kind="recall", value=DEFAULT_RECALL)
_MOST_REVIEWS = 10**8


def choose_target(
    options: TargetOptions, classes: Classes | None, default: Target = _DEFAULT
) -> Target:
    """The one target that was given. Without `classes`, the options that name any are ignored."""
    prices = choose_prices(options, classes)
    values = {
        "recall": options.recall,
        "coverage": options.coverage,
        "max_error": options.max_error,
        "cost": prices.break_even if prices else None,
    }
    given = {kind: value for kind, value in values.items() if value is not None}
    if len(given) > 1:
        raise UsageError("Give only one of --recall, --coverage, --max-error and the costs.")
    if options.unknown_share is not None and not prices:
        raise UsageError("--unknown-share goes with --cost-wrong and --cost-review. Give those.")
    withheld = {
        *default.always_review,
        *_indices(options.always_review, "--always-review", classes),
    }
    if isinstance(options, NewTargetOptions):
        withheld -= _indices(options.release, "--release", classes)
    if classes and len(withheld) == len(classes.names):
        raise UsageError("--always-review names every class, so nothing would be answered.")

    target = default
    for kind, value in given.items():
        _check_share(kind, value)
        target = Target.model_validate(
            {
                "kind": kind,
                "value": value,
                "prices": prices,
                "unknown_share": (options.unknown_share or 0) if prices else None,
                "by_class": kind in ("cost", "max_error"),
            }
        )
    by_class = target.by_class and not options.one_threshold
    return target.model_copy(
        update={"always_review": tuple(sorted(withheld)), "by_class": by_class}
    )


def changed_target(options: NewTargetOptions, old: Manifest) -> Target | None:
    """For an existing bundle; None if no option asks for a change."""
    target = choose_target(options, Classes.of_bundle(old), default=old.target)
    values = (options.recall, options.coverage, options.max_error, options.cost_wrong)
    asked = any((*values, options.always_review, options.release, options.one_threshold))
    return target if asked else None


def choose_prices(options: CostOptions, classes: Classes | None) -> Prices | None:
    """None if no cost was given."""
    wrong, review = options.cost_wrong, options.cost_review
    if options.unknown_share:
        _check_share("unknown_share", options.unknown_share)
    if wrong is review is None and not options.cost_saying and not options.cost_missing:
        return None
    if wrong is None or review is None:
        raise UsageError("Costs need both --cost-wrong and --cost-review, in the same unit.")
    if wrong <= review:
        raise UsageError(
            f"--cost-wrong ({wrong:g}) must be above --cost-review ({review:g}): otherwise no "
            "review ever pays. Are they swapped?"
        )
    if wrong > _MOST_REVIEWS * review:
        raise UsageError(
            f"--cost-wrong is over {_MOST_REVIEWS:,} times --cost-review. No validation set can "
            "show that an answer is that safe: have people review everything."
        )
    return Prices(
        wrong=wrong,
        review=review,
        saying=_class_costs(options.cost_saying, "--cost-saying", classes),
        missing=_class_costs(options.cost_missing, "--cost-missing", classes),
    )


def _indices(names: list[str] | str | None, option: str, classes: Classes | None) -> set[int]:
    listed = [names] if isinstance(names, str) else names or []
    return {_index(name, option, classes) for name in listed if classes}


def _check_share(name: str, value: float) -> None:
    if not 0 < value < 1:
        hint = f" For {value:g}%, write {value / 100:g}." if 1 <= value < 100 else ""
        raise UsageError(f"--{name.replace('_', '-')} is a share between 0 and 1.{hint}")


def _class_costs(
    given: Sequence[str] | Mapping[str, float] | None, option: str, classes: Classes | None
) -> dict[int, float]:
    entries = [f"{k}={v}" for k, v in given.items()] if isinstance(given, Mapping) else given
    costs: dict[int, float] = {}
    for entry in entries or ():
        name, _, number = entry.rpartition("=")
        try:
            cost = float(number)
        except ValueError:
            cost = math.nan
        if not name or not 0 <= cost < math.inf:
            raise UsageError(f"{option} takes CLASS=COST, such as glass=100, and not {entry!r}.")
        if classes and costs.setdefault(_index(name, option, classes), cost) != cost:
            raise UsageError(f"{option} gives {name!r} two different costs.")
    return dict(sorted(costs.items()))


def _index(name: str, option: str, classes: Classes) -> int:
    found = classes.candidates(name)
    if len(found) == 1:
        return found[0]
    if found:
        raise UsageError(f"{option} {name!r} fits several outputs: {found}. Give one's number.")
    (nearest,) = difflib.get_close_matches(name, classes.names, n=1, cutoff=0)
    several = " For several classes, repeat the option." if "," in name else ""
    raise UsageError(
        f"{option} {name!r} is not one of the model's classes. The nearest is {nearest!r}.{several}"
    )
