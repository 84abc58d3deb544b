"""What the Snakefile asks while it builds its DAG. It reads no weight, and loads no NumPy."""
