"""Reading documents, chunking, embedding and FAISS."""
