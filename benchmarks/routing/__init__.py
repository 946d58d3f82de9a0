"""Whether routing pays, and whether its promises hold."""
