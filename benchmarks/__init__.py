"""Speed, memory and disk, measured beside the peers. Run `python -m benchmarks --help`."""
