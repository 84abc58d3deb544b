"""The hot loops, each in C and as a NumPy twin that defines it."""
