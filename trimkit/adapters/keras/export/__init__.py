"""Converts float models to files."""
