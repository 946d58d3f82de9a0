"""The policy's schema, conditions and prompts. Imports no torch."""
