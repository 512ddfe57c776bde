"""Calls the kernels that ours are compared with, for the targets and the benchmarks."""
