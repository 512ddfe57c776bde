"""Tiles: what they are, which ones to try, and what each should cost."""
