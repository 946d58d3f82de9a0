"""GGUF files beside the torch engine and llama-server."""
