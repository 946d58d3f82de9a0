"""Reading question files."""
