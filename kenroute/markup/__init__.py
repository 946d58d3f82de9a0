"""Formatted text and Office files, read as they are shown."""
