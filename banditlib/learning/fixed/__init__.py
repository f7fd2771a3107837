"""Fixed policies: from the log's columns or a model to what each would choose, and the loop that judges that."""
