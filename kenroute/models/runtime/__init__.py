"""A Hugging Face model under torch: its files, its weights and its forward calls."""
