"""Calibrates the cost model: times every candidate of each GEMM alone, then fits the constants."""
