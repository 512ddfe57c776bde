"""Weight formats: one file each, listed in `registry`."""
