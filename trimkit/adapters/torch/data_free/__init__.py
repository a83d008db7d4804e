"""Synthesizes calibration samples from a model alone."""
