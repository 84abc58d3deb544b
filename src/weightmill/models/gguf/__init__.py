"""What the families compose their GGUF mappings from."""
