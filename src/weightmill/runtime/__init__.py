"""Reference runners in NumPy, for `weightmill run` and verification."""
