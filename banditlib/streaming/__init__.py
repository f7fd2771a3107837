"""The engine on Spark: from a log's tables to a run's, exactly once."""
