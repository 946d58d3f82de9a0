"""Fetching a model's files, keeping one copy of it, and the thread that runs it."""
