# Snakemake's --sdm conda runs conda itself. micromamba does not serve.
channels:
  - conda-forge
dependencies:
  - conda >=24.7.1
