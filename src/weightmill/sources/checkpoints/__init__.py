"""Readers that turn checkpoints into lazy tensors."""
