"""The logs of Yahoo's Today Module, R6A and R6B."""
