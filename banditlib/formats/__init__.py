"""Readers of click logs. Nothing here needs Spark."""
