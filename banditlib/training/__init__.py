"""Learning a log into a run, and making its earlier versions again. `replay` reads from top to bottom."""
