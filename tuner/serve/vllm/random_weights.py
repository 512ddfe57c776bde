"""`--load-format moe_random`. vLLM's workers import this through `--worker-extension-cls`."""

from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from tuner.serve.random_weights import randomize


class Extension:
    """It adds nothing to the worker: importing it registers the loader."""


@register_model_loader("moe_random")
class RandomLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        randomize(model, model_config.hf_config)
