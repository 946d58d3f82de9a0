"""The default policy: built from the caller's arguments, and calibrated for any local model."""
