"""Builds models and reads model files without running their code."""
