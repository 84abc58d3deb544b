# llama-quantize makes K-quants, and llama-tokenize and llama-results verify a GGUF file.
channels:
  - conda-forge
dependencies:
  - llama.cpp=9222=cpu*
