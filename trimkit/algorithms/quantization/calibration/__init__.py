"""Chooses activation ranges and channel scales from calibration samples."""
