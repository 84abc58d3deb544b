# Snakemake's --sdm conda runs conda itself. micromamba does not serve.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - conda >=24.7.1
