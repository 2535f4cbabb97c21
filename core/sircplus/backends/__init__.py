"""Devices: how each runs a network and the linear algebra of scoring."""

import os

# Official ONNX Runtime builds send telemetry unless this is set before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
