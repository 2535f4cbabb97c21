"""Prints what the CUDA provider does for each precision of a bundle, on the stand-ins."""

from tests.cuda.stand_ins import counter  # isort: skip

import json
import sys

import numpy as np

from sircplus import SelectiveClassifier
from sircplus.backends.cuda import session
from sircplus.backends.onnx_runtime import open_session, ort

COUNTERS = {
    "plans": [("cudnn", "plans")],
    "launches": [("cudart", "launches")],
    "replays": [("cuda", "replays")],
    "waits": [("cuda", "waits"), ("cudart", "waits")],
    "device_waits": [("cudart", "device_waits")],
    "waits_holding_gil": [("cuda", "waits_holding_gil"), ("cudart", "waits_holding_gil")],
}
placed = []


def open_and_note_places(graph, provider):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    opened = open_session(graph, provider, options=options)
    for part in opened.get_provider_graph_assignment_info():
        placed.extend((node.op_type, part.ep_name) for node in part.get_nodes())
    return opened


def counts():
    return {name: sum(counter(*one) for one in parts) for name, parts in COUNTERS.items()}


def observe(precision):
    placed.clear()
    classifier = SelectiveClassifier.load(sys.argv[1], device="cuda", precision=precision)
    pixels = [[np.zeros(view.shape, np.uint8) for view in classifier.manifest.views]] * 70
    classifier.classify(pixels[:1])  # as the probes would
    before = counts()
    for size in range(1, 71):
        assert len(classifier.classify(pixels[:size])) == size
    return {name: count - before[name] for name, count in counts().items()} | {
        "earlier_plans": before["plans"],
        "tensor_cores": counter("cudnn", "last_engine") == 1,
        "placed": sorted(set(placed)),
    }


session.open_session = open_and_note_places
print(json.dumps({precision: observe(precision) for precision in ("fp32", "fp16")}))
