"""Fake quantization for gradient methods, and the `ModelGraph` of a `.pt2` file."""
