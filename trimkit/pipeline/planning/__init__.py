"""Turns a validated recipe into a graph of tasks."""
