"""Spark jobs that turn input into the tables of a log."""
