"""Writes the output directory and shows progress."""
