"""Registers the experts with transformers, which is imported only then."""

from moe.hf.source import require

NAME = "moe"


def register_transformers() -> None:
    """Make `experts_implementation="moe"` available in transformers, fp8 checkpoints included."""
    transformers = require("transformers", "register_transformers()")
    try:
        from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
        from transformers.integrations.moe import ExpertsInterface

        from moe.integrations.transformers.experts import fp8_forward, plain_forward
    except ImportError as error:
        raise ImportError(
            f"transformers {transformers.__version__} lacks the experts interface that this "
            f"package was tested with ({error}): install transformers 5.17"
        ) from error
    ExpertsInterface.register(NAME, plain_forward)
    FP8ExpertsInterface.register(NAME, fp8_forward)
