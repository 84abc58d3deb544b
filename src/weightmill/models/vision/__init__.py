"""Vision towers and their projectors."""
