"""What `inspect` and `diff` read, and how two models differ."""
