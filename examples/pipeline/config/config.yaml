# This workflow's own settings. weightmill reads none of them.
steps: 60

weightmill:
  source: checkpoints/final
