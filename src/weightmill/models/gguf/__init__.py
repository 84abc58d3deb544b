"""A family's table as a GGUF file."""
