"""Generated inputs that both the tests and the benchmarks run. It imports neither."""
