"""Weights that a library has quantised, as lazy tensors of the values that it gives them."""
