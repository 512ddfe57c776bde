"""Processes that compile and measure. They know no target and no mode."""
