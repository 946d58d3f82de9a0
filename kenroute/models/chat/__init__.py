"""Conversations to tokens, and tokens to replies. Needs no torch."""
