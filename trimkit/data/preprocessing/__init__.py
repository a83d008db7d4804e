"""Preprocessing steps and augmentation."""
