"""From a model's config.json to the layer's keywords."""
