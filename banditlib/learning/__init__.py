"""The learning loop, and the windows and shards around it."""
