"""The published methods, each beside its rivals."""
