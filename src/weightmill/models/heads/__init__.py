"""Pooling and scoring heads."""
