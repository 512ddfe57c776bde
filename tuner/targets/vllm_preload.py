"""Imported by each worker as it starts, so that they all load vLLM at the same time."""

from tuner.targets.vllm_kernel import load

load()
