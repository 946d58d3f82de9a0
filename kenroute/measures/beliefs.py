"""A released import path."""

from kenroute.measures.local.beliefs import text_energies

__all__ = ["text_energies"]
