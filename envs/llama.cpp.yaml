# For the types that llama-quantize makes, importance matrices, a release's quality, and verifying.
channels:
  - conda-forge
dependencies:
  - llama.cpp=9222=cpu*
