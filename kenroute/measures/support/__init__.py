"""Whether the passages support an answer, sentence by sentence."""
