"""The torch decode loop."""
