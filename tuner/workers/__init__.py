"""Processes that compile and measure. They know no target and no mode."""

PRELOAD = "tuner.workers.preload"  # what a fork server imports, unless a mode needs more
