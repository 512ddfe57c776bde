"""Finds the fastest tiles for an MoE layer. Run it as `python -m tuner`."""
