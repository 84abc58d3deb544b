"""The checks of a GGUF file that need no runtime. They know no family."""
