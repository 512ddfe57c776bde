"""Tuned files: their formats, and the look-up."""
