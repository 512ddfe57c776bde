"""What the fork server imports for a tuning job. Nothing here may start CUDA."""

import tuner.tune.session
import tuner.workers.preload  # noqa: F401
