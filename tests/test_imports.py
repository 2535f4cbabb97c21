"""No two parts of a package import each other, not even inside a function."""

import grimp
import pytest


@pytest.mark.parametrize(
    "package", ["sircplus", "sircplus_calibration", "sircplus_service", "sircplus_cli"]
)
def test_there_is_no_import_circle(package):
    graph = grimp.build_graph(package, cache_dir=None)
    folders = [module for module in graph.modules if graph.find_children(module)]
    assert package in folders
    assert not {edge for folder in folders for edge in graph.nominate_cycle_breakers(folder)}
