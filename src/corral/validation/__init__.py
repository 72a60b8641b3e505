"""Splits, calibration, metrics and estimates of the score on new data."""
