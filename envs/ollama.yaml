# Ollama, in which a release's Modelfile is checked.
channels:
  - conda-forge
dependencies:
  - ollama=0.24.*=cpu*
