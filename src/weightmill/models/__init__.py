"""One file per family of language models, named for its model_type."""
