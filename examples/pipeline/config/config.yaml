# This workflow's own settings. weightmill reads none of them.
steps: 150

weightmill:
  source: checkpoints/final
