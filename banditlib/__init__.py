"""Contextual bandits that learn hidden features."""
