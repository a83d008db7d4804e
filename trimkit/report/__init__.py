"""Renders a run's results as a terminal table, an HTML page with plots, and a CSV file."""
