"""Each case names every alert that fires in it, so it shows that the others stay quiet."""

import re
from functools import partial

import numpy as np
import pytest

from sircplus.errors import SircplusError
from sircplus_service.errors import error_codes
from tests.deploy.programs import ROOT
from tests.monitoring.promtool import ALERTS, difference, series_name

MINUTES = 20


def replica(
    instance="a",
    *,
    minutes=MINUTES,
    answers=200,
    rejected=0.1,
    unfamiliar=0.01,
    band=(0.08, 0.12),
    errors=None,
    up=1,
    on_gpu=0,
    **gauges,
):
    """One replica's series. Each argument is for every minute, or a list with one for each."""

    def level(values):
        each = np.broadcast_to(values, minutes).astype(int).tolist()
        return [each[0], *each]

    def total(values):
        return [0, *np.cumsum(np.broadcast_to(values, minutes)).round(6).tolist()]

    def name(metric, **labels):
        return series_name(f"sircplus_{metric}", instance=instance, **labels)

    answers, rejected, unfamiliar = map(np.asarray, (answers, rejected, unfamiliar))
    series = {series_name("up", instance=instance): level(up)}
    for decision, reason, share in (
        ("accept", "none", 1 - rejected),
        ("reject", "uncertain", rejected - unfamiliar),
        ("reject", "unfamiliar", unfamiliar),
    ):
        series[name("decisions_total", decision=decision, reason=reason)] = total(answers * share)
    for kind, ends in (("all", band), ("unfamiliar", (0.005, 0.02))):
        for bound, end in zip(("low", "high"), ends, strict=True):
            series[name("expected_rejections_total", kind=kind, bound=bound)] = total(answers * end)
    for code, count in ({"bad_image": 0} | (errors or {})).items():
        series[name("errors_total", code=code)] = total(count)
    for gauge, values in (
        {"gpu_missing": 0, "reload_failed": 0, "engine_down": 0} | gauges
    ).items():
        series[name(gauge)] = level(values)
    series[name("bundle_info", device="cuda")] = level(on_gpu)
    series[name("bundle_info", device="cpu")] = level(1 - np.asarray(on_gpu))
    return series


def change(before, after, minute=10):
    return np.where(np.arange(MINUTES) < minute, before, after)


def vanishing(series, minute=10):
    return {
        name: values[:minute] + ["stale"] + ["_"] * (MINUTES - minute)
        for name, values in series.items()
    }


def restarting(series, minute=10):
    """Its counters start again from zero."""
    return {
        name: values[:minute] + [round(v - values[minute - 1], 6) for v in values[minute:]]
        if "_total" in name
        else values
        for name, values in series.items()
    }


def among_pods(series, name="sircplus"):
    """With the Helm chart's labels, beside another program's pods: one up and one down."""
    labels = 'job="kubernetes-pods", namespace="default", pod="{0}-1", app_kubernetes_io_name="{0}"'
    others = {series_name("up", instance=f"other-{up}"): [up] * (MINUTES + 1) for up in (0, 1)}
    return {
        key.replace('job="sircplus"', labels.format(app)): values
        for app, group in ((name, series), ("other", others))
        for key, values in group.items()
    }


def classes(cats, expected=0.1, answers=100, validation=1000):
    """A replica that predicts this share of cats."""
    series = {series_name("sircplus_validation_images"): [validation] * (MINUTES + 1)}
    cats, expected = np.broadcast_to(cats, MINUTES), np.broadcast_to(expected, MINUTES)
    for label, seen, usual in (("cat", cats, expected), ("(other)", 1 - cats, 1 - expected)):
        name = partial(series_name, label=label)
        series[name("sircplus_predictions_total")] = [0, *np.cumsum(answers * seen).tolist()]
        series[name("sircplus_expected_class_share")] = [float(usual[0]), *usual.tolist()]
    return replica() | series


def labelled(**figures):
    return replica() | {
        series_name("sircplus_accepted_error", figure=name): [value] * (MINUTES + 1)
        for name, value in figures.items()
    }


def sampled(**per_minute):
    return replica() | {
        series_name("sircplus_review_images_total", result=name): [
            count * minute for minute in range(MINUTES + 1)
        ]
        for name, count in per_minute.items()
    }


FIRING = {
    "SircplusClassMixChanged": {
        "a class doubles": classes(0.21),
        "one vanishes": classes(0),
        "one that was never predicted": classes(0.05, expected=0),
    },
    "SircplusPromiseBroken": {"beyond doubt": labelled(floor=0.06, low=0.1, promised=0.05)},
    "SircplusReviewFolderFull": {"full": sampled(stored=0, full=1)},
    "SircplusDecodersStuck": {"one thread": replica(decoders_stuck=change(0, 1))},
    "SircplusRejectionHigh": {
        "rejection doubles": replica(rejected=change(0.1, 0.2)),
        "on replicas that each see too little": {
            name: values
            for instance in "abcdef"
            for name, values in replica(instance, answers=2, rejected=0.4).items()
        },
        "with little traffic": replica(minutes=70, answers=2, rejected=0.4),
        "after a replica has vanished": vanishing(replica(), 5)
        | replica("b", rejected=change(0.1, 0.3)),
        "across a restart": restarting(replica(answers=8, rejected=0.4)),
    },
    "SircplusRejectionLow": {"nearly all accepted": replica(rejected=change(0.1, 0.02, 5))},
    "SircplusUnfamiliarRising": {"within the band of all": replica(unfamiliar=change(0.01, 0.06))},
    "SircplusErrors": {
        "on one replica of two": replica() | replica("b", errors={"inference_failed": 10}),
        "with no answer at all": replica(answers=0, errors={"non_finite_output": 5}),
    },
    "SircplusSheddingLoad": {
        "a full queue": replica(errors={"overloaded": 10}),
        "timeouts": replica(errors={"timeout": 10}),
    },
    "SircplusDown": {
        "every target has vanished": vanishing(replica() | replica("b")),
        "no scrape succeeds": replica(up=change(1, 0, 16)),
        "the engine cannot run": replica(engine_down=change(0, 1, 16)),
    },
    "SircplusReplicaDown": {
        "one of two": replica() | replica("b", up=0),
        "its engine": replica() | replica("b", engine_down=1),
        "it keeps restarting": replica() | replica("b", up=np.arange(MINUTES) % 4 == 3),
    },
    "SircplusGpuMissing": {
        "unusable": replica(on_gpu=1) | replica("b", gpu_missing=1),
        "gone since a restart": replica(on_gpu=change(1, 0)),
    },
    "SircplusReloadFailed": {"one of two": replica() | replica("b", reload_failed=change(0, 1))},
}

QUIET = {
    "SircplusClassMixChanged": {
        "a trifle under heavy traffic": classes(0.15, answers=100_000),
        "few validation images": classes(0.21, validation=100),
        "too few answers": classes(0.9, answers=5),
        "a new bundle expects it": classes(change(0.1, 0.6, 3), expected=change(0.1, 0.6, 3)),
    },
    "SircplusPromiseBroken": {
        "only a single look's interval": labelled(floor=0.04, low=0.06, promised=0.05),
        "no promise": labelled(floor=0.5, promised="NaN"),
    },
    "SircplusReviewFolderFull": {"a burst": sampled(stored=100, behind=1)},
    "SircplusDecodersStuck": {"it ends": replica(decoders_stuck=np.arange(MINUTES) == 10)},
    "SircplusRejectionHigh": {
        "as expected": replica(),
        "too few answers": replica(answers=4, rejected=0.9),
        "within chance": replica(answers=6, rejected=0.2),
        "a trifle under heavy traffic": replica(answers=100_000, rejected=0.135),
        "a new bundle expects more": replica(
            rejected=change(0.1, 0.4), band=(change(0.08, 0.37), change(0.12, 0.43))
        ),
        "a new bundle expects less": replica(
            rejected=change(0.4, 0.1), band=(change(0.37, 0.08), change(0.43, 0.12))
        ),
        "a cost target that reviews most": replica(rejected=0.83, band=(0.77, 0.84)),
        "a cost target that reviews all": replica(answers=333, rejected=1, band=(0.99, 1)),
        "replicas with different bundles": replica(answers=20)
        | replica("b", answers=2000, rejected=0.4, band=(0.37, 0.43)),
    },
    "SircplusRejectionLow": {
        "nearly all reviewed": replica(rejected=0.994, band=(0.993, 1)),
        "too few answers": replica(answers=4, rejected=0, unfamiliar=0),
        "just under the band": replica(rejected=0.07),
        "no traffic": replica(answers=0),
    },
    "SircplusUnfamiliarRising": {"a handful": replica(answers=5.2, unfamiliar=0.09)},
    "SircplusErrors": {
        "the callers' mistakes": replica(errors={"bad_image": 100, "unauthorized": 100}),
        "too few attempts": replica(answers=0, errors={"inference_failed": 1}),
        "a small share": replica(answers=1000, errors={"inference_failed": 1}),
    },
    "SircplusSheddingLoad": {
        "a small share": replica(answers=1000, errors={"overloaded": 5}),
        "too few attempts": replica(answers=0, errors={"overloaded": 1}),
    },
    "SircplusDown": {"a short restart": replica(up=np.arange(MINUTES) != 10)},
    "SircplusReplicaDown": {"scaled in": replica() | vanishing(replica("b", up=change(1, 0, 9)))},
    "SircplusGpuMissing": {"a mixed fleet": replica(on_gpu=1) | replica("b")},
    "SircplusReloadFailed": {"a good reload": replica(reload_failed=0)},
}


def cases(table):
    return [
        pytest.param(alert, series, id=f"{alert}: {story}")
        for alert in ALERTS
        for story, series in table[alert].items()
    ]


@pytest.mark.parametrize(("alert", "series"), cases(FIRING))
def test_fires(alert, series):
    assert not difference(series, [alert], step=60)


@pytest.mark.parametrize(("alert", "series"), cases(QUIET))
def test_stays_quiet(alert, series):
    assert not difference(series, [], step=60)


@pytest.mark.parametrize("alert", ALERTS)
def test_fires_among_other_pods(alert):
    assert not difference(among_pods(next(iter(FIRING[alert].values()))), [alert], step=60)


@pytest.mark.parametrize("name", ["sircplus", "renamed"])
def test_only_our_pods_count(name):
    assert not difference(among_pods(replica(), name), [], step=60)
    down = among_pods(replica(up=change(1, 0, 16)), name)
    assert not difference(down, ["SircplusDown"], step=60)


def test_a_pod_that_never_answered_is_known_by_its_label():
    series = among_pods(replica() | {series_name("up", instance="b"): [0] * (MINUTES + 1)})
    assert not difference(series, ["SircplusReplicaDown"], step=60)


def test_alerts_end_with_their_cause():
    troubled = np.arange(2 * MINUTES) < 10
    rejected = np.where(troubled, 0.6, 0.1)
    series = replica(minutes=2 * MINUTES, answers=1000, rejected=rejected, reload_failed=troubled)
    assert not difference(series, ["SircplusRejectionHigh", "SircplusReloadFailed"], step=60)
    assert not difference(series, [], step=60, ever=False)


def test_frequent_scrapes_show_a_change_within_seconds():
    series = replica(answers=50, rejected=change(0.1, 0.3, MINUTES - 4))
    assert not difference(series, ["SircplusRejectionHigh"], step=5)


def test_every_fault_of_the_service_is_watched():
    def faults(kind):
        own = {kind.code} if kind.status >= 500 else set()
        return own.union(*map(faults, kind.__subclasses__()))

    expressions = " ".join(rule["expr"] for rule in ALERTS.values())
    watched = "|".join(re.findall(r'code=~"(.*?)"', expressions)).split("|")
    assert set(watched) == faults(SircplusError) & set(error_codes())


@pytest.mark.parametrize("alert", ALERTS)
def test_has_a_runbook_entry(alert):
    page, anchor = ALERTS[alert]["annotations"]["runbook"].split("#")
    assert anchor == alert.lower()
    assert f"\n### {alert}\n" in (ROOT / page).read_text()
