"""Chooses which nodes fall back to float."""
