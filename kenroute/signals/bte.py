"""A released import path."""

from kenroute.signals.studied.bte import features

__all__ = ["features"]
