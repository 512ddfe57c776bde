"""Who takes part in a benchmark: our kernels, and one module for each peer."""
