"""Evidence that an output computes what its source does."""
