"""Putting many rows' pairs to the NLI model at once."""
