"""Reading the logs and evals of other tools."""
