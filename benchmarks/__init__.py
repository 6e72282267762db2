"""Speed comparisons. Run `python -m benchmarks.throughput --help`."""
