"""A Hugging Face model on torch."""
