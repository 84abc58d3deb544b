"""A model folder for mlx-lm."""
