"""The experts implementation for transformers."""
