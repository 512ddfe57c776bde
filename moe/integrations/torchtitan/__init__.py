"""torchtitan 0.3's routed experts on these kernels."""
