"""Readers of checkpoints, adapters and tokenizers, here or on the hub."""
