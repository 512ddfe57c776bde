"""Fits the constants of the two cost models: that of our kernels, and that of the servers'."""
