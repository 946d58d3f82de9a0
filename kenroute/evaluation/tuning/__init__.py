"""`tune`: from logs and the names of models to a policy."""
