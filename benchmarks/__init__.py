"""Speed, memory and accuracy, compared with the fastest peers. Run `python -m benchmarks --help`."""
