"""Reads, rewrites and folds FX graphs."""
