"""Runs recipes: validation, task planning, caching, execution and the output directory."""
