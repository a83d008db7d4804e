"""Schedules tasks and runs them in local worker processes or on Ray."""
