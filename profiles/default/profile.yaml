# Snakemake loads this by itself. It has no `cores`, which would override -j. No result rests on it.
scheduler: greedy
max-jobs-per-timespan: 10000/1s
# It weighs every job that is ready at every turn, which for a long sheet is most of the run.
scheduler-subsample: 32
# A killed run needs no flag and no unlocking: the Snakefile holds a lock that dies with it.
rerun-incomplete: true
nolock: true
# The stamps among the rules' inputs say what is stale, so Snakemake need not read its records.
rerun-triggers: mtime
