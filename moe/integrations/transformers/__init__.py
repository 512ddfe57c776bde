"""The experts implementation for transformers."""

NAME = "moe"
