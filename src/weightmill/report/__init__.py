"""The page and the plot that `snakemake --report` shows for each target."""
