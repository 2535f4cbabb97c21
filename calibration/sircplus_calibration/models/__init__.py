"""From a checkpoint or an ONNX file to the graph that is served."""
