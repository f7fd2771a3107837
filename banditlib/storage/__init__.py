"""The Spark session, file listings and Delta tables."""
