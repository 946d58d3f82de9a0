"""Reading documents, indexing them and searching them."""
