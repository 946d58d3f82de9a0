"""Requests and replies as messages, in one form for every API and framework."""
