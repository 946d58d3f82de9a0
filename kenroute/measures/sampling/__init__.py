"""Further answers, sampled and grouped by meaning."""
