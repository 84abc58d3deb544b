"""Lazy tensors: each step is data that says how to get values, and reads only on demand."""
