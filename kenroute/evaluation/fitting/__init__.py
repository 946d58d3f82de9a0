"""From a run to a profile."""
