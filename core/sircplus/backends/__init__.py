"""Running graphs and linear algebra on the CPU or a GPU."""

import os

# Official ONNX Runtime builds send telemetry unless this is set before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
