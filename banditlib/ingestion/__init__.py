"""Adding input to a log. `job` reads from top to bottom."""
