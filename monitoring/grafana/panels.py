"""The kinds of panel that the dashboard is made of."""

from typing import TypeVar

from grafana_foundation_sdk.builders import common, heatmap, prometheus, statetimeline, timeseries
from grafana_foundation_sdk.builders.dashboard import FieldColor
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models.dashboard import (
    DataSourceRef,
    DynamicConfigValue,
    FieldColorModeId,
)
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = TypeVar("Panel", timeseries.Panel, statetimeline.Panel, heatmap.Panel)
Queries = dict[str, str]  # legend: PromQL

_GREY = DynamicConfigValue("color", {"mode": "fixed", "fixedColor": "gray"})
_DASHED = DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [6, 6]})


def lines(title: str, meaning: str, unit: str, queries: Queries) -> timeseries.Panel:
    """A series whose legend starts with "expected" is grey and dashed."""
    return (
        _filled(timeseries.Panel(), title, meaning, queries)
        .unit(unit)
        .axis_soft_min(0)
        .line_width(2)
        .show_points(style.VisibilityMode.NEVER)
        .legend(
            common.VizLegendOptions()
            .show_legend(True)
            .display_mode(style.LegendDisplayMode.LIST)
            .placement(style.LegendPlacement.BOTTOM)
        )
        .tooltip(
            common.VizTooltipOptions()
            .mode(style.TooltipDisplayMode.MULTI)
            .sort(style.SortOrder.DESCENDING)
        )
        .override_by_regexp("/^expected.*/", [_GREY, _DASHED])
    )


def with_band(panel: timeseries.Panel, low: str, high: str) -> timeseries.Panel:
    """Shades the space between the two series of these names."""
    shading = [
        DynamicConfigValue("custom.fillBelowTo", low),
        DynamicConfigValue("custom.fillOpacity", 20),
    ]
    return panel.override_by_name(high, shading)


def timeline(title: str, meaning: str, queries: Queries) -> statetimeline.Panel:
    """A row for each series, with a bar wherever it exists."""
    return (
        _filled(statetimeline.Panel(), title, meaning, queries)
        .merge_values(True)
        .show_value(style.VisibilityMode.AUTO)
        .legend(common.VizLegendOptions().show_legend(False))
        .color_scheme(FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))
    )


def buckets(title: str, meaning: str, query: str) -> heatmap.Panel:
    """`query` gives a histogram's cumulative buckets."""
    target = prometheus.Dataquery().expr(query).ref_id("A").range().legend_format("{{le}}")
    return (
        _filled(heatmap.Panel(), title, meaning, {})
        .with_target(target.format(PromQueryFormat.HEATMAP))
        .calculate(False)
        .max_data_points(60)
        .color(
            heatmap.HeatmapColorOptions()
            .mode(HeatmapColorMode.SCHEME)
            .scheme("Blues")
            .steps(32)
            .min(0)
        )
    )


def _filled(panel: Panel, title: str, meaning: str, queries: Queries) -> Panel:
    for index, (legend, query) in enumerate(queries.items()):
        target = prometheus.Dataquery().expr(query).legend_format(legend).range()
        panel.with_target(target.ref_id(chr(ord("A") + index)))
    return panel.title(title).description(meaning).datasource(SOURCE).height(7).span(8)
