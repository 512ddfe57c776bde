"""Hugging Face models: their configs, their checkpoints, and the plug-in for transformers."""
