"""Magnitude and channel pruning."""
