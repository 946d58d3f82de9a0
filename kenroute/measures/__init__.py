"""Running models to obtain the evidence that signals read."""
