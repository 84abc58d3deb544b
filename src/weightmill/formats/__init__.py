"""One module per output: its layout, and a reader beside it."""
