"""From overrides to a checked Job. The schema is read before torch is imported."""
