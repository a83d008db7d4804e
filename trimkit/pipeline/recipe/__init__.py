"""Parses and validates recipes."""
