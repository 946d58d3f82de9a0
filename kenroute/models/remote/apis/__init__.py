"""The wire formats in which a URL model can be called."""
