"""The decode loop, for any runner. Needs no torch."""
