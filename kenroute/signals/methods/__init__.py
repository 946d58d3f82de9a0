"""The signals of everyday policies."""
