"""One layer's weights, from a checkpoint."""
