"""Synthetic click logs in the shape and format of Yahoo's R6A."""
