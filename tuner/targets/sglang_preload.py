"""Imported by each worker as it starts, so that they all load SGLang at the same time."""

from tuner.targets.sglang_kernel import load

load()
