"""Tiles: what they are, which to try, what they should cost, and where tuned ones are kept."""
