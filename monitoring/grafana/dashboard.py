"""The dashboard. `python -m monitoring.grafana.dashboard` writes its JSON."""

from pathlib import Path

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, VariableOption

from monitoring.grafana.panels import buckets, lines, timeline, with_band

JSON_FILE = Path(__file__).parent / "dashboards" / "sircplus.json"

_SHARE = "percentunit"
_WINDOWS = ("1m", "3m", "10m", "30m", "3h")
_DEFAULT_WINDOW = "3m"  # a rate needs two scrapes, which may be a minute apart
# As `sircplus:up` in the rules, which the dashboard does without.
_UP = (
    'up{job="sircplus"} or up{app_kubernetes_io_name="sircplus"} '
    "or up and last_over_time(sircplus_engine_down[1d])"
)


def rate(metric: str, by: str = "") -> str:
    grouping = f" by ({by}) " if by else ""
    return f"sum{grouping}(rate(sircplus_{metric}[$window]))"


def per_answer(metric: str, by: str = "") -> str:
    return f"{rate(metric, by)} / scalar({rate('decisions_total')})"


def quantile(share: float, histogram: str, by: str = "", selector: str = "") -> str:
    summed = rate(f"{histogram}_bucket{selector}", f"le, {by}" if by else "le")
    return f"histogram_quantile({share}, {summed})"


def expected(kind: str, bound: str) -> str:
    return per_answer(f'expected_rejections_total{{kind="{kind}", bound="{bound}"}}')


def add_causes(board: dashboard.Dashboard) -> None:
    """The first screen. The left column is the symptom, and the rest are its possible causes."""
    rejected = 'decisions_total{decision="reject"}'
    board.with_row(dashboard.Row("Has rejection changed, and why?"))
    rejection = lines(
        "Rejection rate",
        "The band is the 95% interval of the rate on the bundle's validation images, with room "
        "above for a cost target's --unknown-share.",
        _SHARE,
        {
            "rejected": per_answer(rejected),
            "expected, low": expected("all", "low"),
            "expected, high": expected("all", "high"),
        },
    )
    board.with_panel(with_band(rejection, "expected, low", "expected, high"))
    board.with_panel(
        timeline(
            "A new bundle?",
            "What was served when, and on how many replicas.",
            {"{{bundle_id}} {{model}}": _replicas_by("bundle_id, model")},
        )
    )
    board.with_panel(
        timeline(
            "A changed device?",
            "Where and in which precision the model ran, and on how many replicas.",
            {"{{device}} {{precision}}": _replicas_by("device, precision")},
        )
    )
    board.with_panel(
        lines(
            "Rejections by reason",
            "Uncertain: the classes are hard to tell apart. Unfamiliar: unlike the training data. "
            "Always review: the bundle withholds the predicted class.",
            _SHARE,
            {
                "{{reason}}": per_answer(rejected, "reason"),
                "expected unfamiliar, at most": expected("unfamiliar", "high"),
            },
        )
    )
    lowest = rate('score_percentile_bucket{le="0.1"}', "score")
    board.with_panel(
        lines(
            "Changed inputs? Images in each score's lowest tenth",
            "The share of images that score below 90% of the validation images.",
            _SHARE,
            {
                "{{score}}": f"{lowest} / {rate('score_percentile_count', 'score')}",
                "expected": "vector(0.1)",
            },
        )
    )
    board.with_panel(
        lines(
            "Changed inputs? Each score's median",
            "As a percentile of the validation images. Lower is less confident or less familiar.",
            _SHARE,
            {"{{score}}": quantile(0.5, "score_percentile", "score"), "expected": "vector(0.5)"},
        )
    )
    board.with_panel(
        lines(
            "Rejection rate by replica",
            "One line apart from the others points at that replica, or at who calls it.",
            _SHARE,
            {
                "{{instance}}": f"{rate(rejected, 'instance')} / "
                + rate("decisions_total", "instance")
            },
        )
    )
    tenths = 'score_percentile_bucket{score="confidence", le=~"0[.][1-9]|[+]Inf"}'
    board.with_panel(
        buckets(
            "Confidence, by tenth of the validation images",
            "Without drift every row has the same shade.",
            per_answer(tenths, "le"),
        )
    )
    board.with_panel(
        timeline(
            "Alerts",
            "docs/monitoring.md has a runbook entry for each.",
            {
                "{{alertname}}": "count by (alertname) "
                '(ALERTS{alertname=~"Sircplus.*", alertstate="firing"})'
            },
        ).no_value("None")
    )


def add_labels(board: dashboard.Dashboard) -> None:
    """Replicas that share a review folder agree. Of those that do not, the worst is shown."""

    def figure(name: str) -> str:
        return f'max(sircplus_accepted_error{{figure="{name}"}})'

    accepted = rate('decisions_total{decision="accept"}')
    board.with_row(dashboard.Row("Are accepted answers right?"))
    error = lines(
        "Error among accepted answers",
        "From reviewers' labels, over all of the served bundle's answers, with a 95% interval. "
        "What chance_right expects needs no labels, and is blind to new classes.",
        _SHARE,
        {
            "by the labels": figure("value"),
            "low": figure("low"),
            "high": figure("high"),
            "expected, at most": figure("promised"),
            "by chance_right": f"({rate('expected_errors_total')} > 0) / {accepted}",
        },
    )
    board.with_panel(with_band(error, "low", "high"))
    board.with_panel(
        lines(
            "Labels waiting",
            "Stored images that no reviewer has labelled. Label them at /review.",
            "short",
            {"{{decision}}": "max by (decision) (sircplus_labels_waiting)"},
        )
    )
    board.with_panel(
        lines(
            "Answers that no label speaks for",
            "The error leaves these out: the folder was full, or they came after the labelling.",
            _SHARE,
            {"of accepted answers": figure("unseen")},
        )
    )


def add_classes(board: dashboard.Dashboard) -> None:
    shares = per_answer("predictions_total", "label")
    board.with_row(dashboard.Row("Predictions"))
    board.with_panel(
        lines(
            "Mix of predicted classes",
            "The 30 classes predicted most on the validation images, and the rest as (other).",
            _SHARE,
            {"{{label}}": f"{shares} > 0"},
        )
    )
    board.with_panel(
        lines(
            "Class share, minus its share at calibration",
            "Without drift every line stays near zero.",
            _SHARE,
            {"{{label}}": f"{shares} - avg by (label) (sircplus_expected_class_share)"},
        )
    )
    board.with_panel(
        lines(
            "Answers by stage",
            "In a cascade, harder images send more work to stage 1.",
            _SHARE,
            {"stage {{stage}}": per_answer("stage_answers_total", "stage")},
        )
    )


def add_service(board: dashboard.Dashboard) -> None:
    board.with_row(dashboard.Row("Service"))
    total = '{stage="total"}'
    panels = (
        lines(
            "Traffic",
            "A request may hold many images.",
            "cps",
            {
                "images answered": rate("decisions_total"),
                "requests, status {{status}}": rate("requests_total", "status"),
            },
        ),
        lines(
            "Errors",
            "Failed requests, and failed images of a batch.",
            "cps",
            {"{{code}}": f"{rate('errors_total', 'code')} > 0"},
        ).no_value("None"),
        lines(
            "Latency",
            "Of answered requests, from their first byte.",
            "s",
            {f"p{p}": quantile(p / 100, "stage_seconds", selector=total) for p in (50, 95, 99)},
        ),
        lines(
            "Latency by stage, p95",
            "Read is per request, decode and queue per image, inference and scoring per batch.",
            "s",
            {"{{stage}}": quantile(0.95, "stage_seconds", "stage", '{stage!="total"}')},
        ),
        lines(
            "Queue",
            "Images admitted and not yet answered, as a share of the limit. Beyond it come 503s.",
            _SHARE,
            {"{{instance}}": "sircplus_queue_images / sircplus_queue_capacity"},
        ),
        lines(
            "Batch size",
            "Images in each inference. It grows with load.",
            "short",
            {"mean": f"{rate('batch_size_sum')} / {rate('batch_size_count')}"},
        ),
        lines(
            "Replicas",
            "Those that Prometheus reaches, and those in trouble.",
            "short",
            {
                "up": f"sum({_UP})",
                "engine down": "sum(sircplus_engine_down)",
                "GPU unusable": "sum(sircplus_gpu_missing)",
                "last reload failed": "sum(sircplus_reload_failed)",
            },
        ),
        lines(
            "Threshold",
            "It changes only with the bundle or the precision.",
            "short",
            {"highest": "max(sircplus_threshold)", "lowest": "min(sircplus_threshold)"},
        ),
        lines(
            "Review folder",
            "What became of the images that were sampled, and of the labels that callers sent.",
            "cps",
            {
                "{{result}}": rate("review_images_total", "result"),
                "feedback, {{result}}": rate("feedback_total", "result"),
            },
        ),
    )
    for panel in panels:
        board.with_panel(panel)


def render() -> str:
    window = (
        dashboard.CustomVariable("window")
        .label("Averaged over")
        .values(",".join(_WINDOWS))
        .options([VariableOption(each == _DEFAULT_WINDOW, each, each) for each in _WINDOWS])
        .current(VariableOption(True, _DEFAULT_WINDOW, _DEFAULT_WINDOW))
    )
    board = (
        dashboard.Dashboard("sircplus")
        .uid("sircplus")
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Source").type("prometheus")
        )
        .with_variable(window)
    )
    for add in (add_causes, add_labels, add_classes, add_service):
        add(board)
    built = board.build()
    for number, panel in enumerate(built.panels or [], start=1):
        panel.id_val = number
    return JSONEncoder(sort_keys=True, indent=1).encode(built) + "\n"


def _replicas_by(labels: str) -> str:
    return f"count by ({labels}) (sircplus_bundle_info == 1)"


if __name__ == "__main__":
    JSON_FILE.write_text(render())
