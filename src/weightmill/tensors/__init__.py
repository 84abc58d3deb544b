"""Lazy tensors, and the kernels that compute them."""
