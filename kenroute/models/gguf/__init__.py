"""GGUF files on llama.cpp, under the same decode loop as the torch engine."""
