"""Imported by the fork server, so that its workers start with the slow steps behind them.

Nothing here may start CUDA, which does not survive a fork.
"""

import gc
import os
from contextlib import suppress

import torch

import tuner.workers.compile_pool  # noqa: F401
from moe.runtime.compile import hash_compiler

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Asking for a GPU then does not start CUDA.
with suppress(Exception):  # It only saves time, and an error here would end the server.
    hash_compiler()
    (torch.empty(2, device="meta") * 2).abs()  # imports the meta kernels that are written in Python
gc.freeze()  # The workers' collections then leave the shared pages alone.
