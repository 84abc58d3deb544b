"""What the families' files are read with."""
