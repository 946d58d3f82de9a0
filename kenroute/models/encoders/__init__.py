"""Small models that do not chat."""
