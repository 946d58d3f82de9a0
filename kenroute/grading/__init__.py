"""Whether an answer is right: by its words, or by a model as judge."""
