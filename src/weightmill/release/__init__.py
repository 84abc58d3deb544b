"""A folder of GGUF files with their card and their measured quality, ready to upload."""
