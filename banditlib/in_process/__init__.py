"""`Bandit`, which ranks and learns with no job and no files."""
