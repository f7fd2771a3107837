"""Earlier versions of a run's model: keeping snapshots, making a version again, and going back to it."""
