"""Finds the fastest tiles for an MoE layer. Run it as `python -m tuner`."""

import warnings

# NumPy is no dependency. The fork server and joblib's workers import this before torch.
warnings.filterwarnings("ignore", "Failed to initialize NumPy", UserWarning)
