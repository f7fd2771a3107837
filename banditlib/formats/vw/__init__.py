"""Vowpal Wabbit's logs, read as tables."""
