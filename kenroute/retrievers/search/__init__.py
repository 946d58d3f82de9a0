"""From a question to the passages that a model reads."""
