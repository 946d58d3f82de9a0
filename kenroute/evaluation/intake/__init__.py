"""What `tune` and `record` settle before they call a model: the candidates, the rows, the signals and the spend."""
