"""ONNX and TFLite files: running, inspecting, reading as a graph, and writing."""
