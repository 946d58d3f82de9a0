"""Fitting a head, and its thresholds, on graded readings."""
