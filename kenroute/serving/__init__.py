"""The OpenAI-compatible server and its Ray Serve deployment."""
