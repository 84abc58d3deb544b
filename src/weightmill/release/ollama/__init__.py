"""A Modelfile with which Ollama makes the prompts of the source's chat template."""
