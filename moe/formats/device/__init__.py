"""What the formats' device functions share."""
