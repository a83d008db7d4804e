"""Measures a model's outputs against labels or against another model's outputs."""
