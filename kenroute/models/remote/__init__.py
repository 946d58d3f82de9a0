"""Models in another process."""
