"""Joining live messages into a run's own log, and learning it. `job` reads from top to bottom."""
