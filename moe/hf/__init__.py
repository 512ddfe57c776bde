"""Hugging Face models: their configs and their checkpoints."""
