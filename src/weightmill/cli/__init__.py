"""The `weightmill` command."""
