"""Errors, progress, stored formats and other definitions that every package uses."""
