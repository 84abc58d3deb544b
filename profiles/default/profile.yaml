# Snakemake loads this by itself. It has no `cores`, which would override -j.
scheduler: greedy
max-jobs-per-timespan: 10000/1s
# A killed run needs no flag and no unlocking: the Snakefile holds a lock that dies with it.
rerun-incomplete: true
nolock: true
# Receipts decide what is stale. Every run's markers have new names, which is no change of input.
rerun-triggers: mtime
