"""Making and reading a run."""
