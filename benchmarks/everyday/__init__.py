"""The default policy: fitting its profile, and measuring it."""
