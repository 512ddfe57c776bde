"""Random inputs for one shape, and what the right output is."""
