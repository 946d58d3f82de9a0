"""One file per method: arrays in, a number out. Imports no torch."""
