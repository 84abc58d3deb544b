"""A decoder-only language model under canonical names."""
