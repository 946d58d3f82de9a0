"""The policy schema and its conditions. Imports no torch."""
