"""How tasks run, and how their rows reach the store."""
