"""Launching, compiling and replaying kernels: the only code that uses Triton's private names."""
