"""What `record` settles before it calls a model: the rows, the signals and the spend."""
