"""The trainer and its losses."""
