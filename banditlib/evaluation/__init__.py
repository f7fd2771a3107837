"""Estimates and intervals from a run's sums."""
