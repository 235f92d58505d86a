"""PLUMBER2: land models against out-of-sample empirical and physical benchmarks."""
