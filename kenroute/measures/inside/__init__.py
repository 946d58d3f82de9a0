"""Evidence from inside a model in this process."""
