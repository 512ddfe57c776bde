"""The modules: parameters and state dicts."""
