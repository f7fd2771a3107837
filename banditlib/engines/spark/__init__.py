"""Running the jobs on Spark. No other package imports PySpark."""
