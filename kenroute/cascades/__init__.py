"""The route loop, what supplies it, and what it may spend."""
