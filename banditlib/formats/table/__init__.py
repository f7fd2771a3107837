"""A user's own log: files become `Raw` columns, those become checked rows, and rows in order become events."""
