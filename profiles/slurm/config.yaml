# snakemake --profile profiles/slurm output/bf16 --config source=...
#
# Snakemake adds profiles/default to this. Each rule states its own threads, memory, disk and time.
executor: slurm
jobs: 64
# The submitting node is shared, and runs only the light rules.
local-cores: 2
# A file written on one node can take this long to appear on another.
latency-wait: 60
# A build is a chain of short stages, and the plugin's own 40 seconds would be spent on each.
slurm-init-seconds-before-status-checks: 10
# Otherwise a second shell reads the command, and expands any $ or ` in a path.
slurm-pass-command-as-script: true

# Where your site needs them:
# default-resources:
#   slurm_account: my-account
#   slurm_partition: my-partition
