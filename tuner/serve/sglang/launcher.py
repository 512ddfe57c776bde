"""`python -m sglang.launch_server`, with two hooks for the benchmark.

`--load-format dummy` gives our random weights. And once the model has loaded, a line says what the
weights take: SGLang's own figure counts whatever other servers allocated on that GPU meanwhile.

SGLang spawns its schedulers, and each imports this module again, so the hooks reach them too.
"""

import runpy
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from tuner.serve.random_weights import randomize


def draw_weights(model: torch.nn.Module, *_: Any, **__: Any) -> None:
    randomize(model, getattr(model, "config", None))
    print("mode=serve drew random weights", flush=True)


def describe_model(_: Any, runner: Any, *__: Any, **___: Any) -> None:
    print(f"mode=serve loaded {torch.cuda.memory_allocated() / 2**30:.2f} GiB of weights")
    layers = (it for it in runner.model.modules() if hasattr(it, "moe_runner_config"))
    for name in {_kernels_of(layer) for layer in layers if hasattr(layer, "quant_method")}:
        print(f"mode=serve found experts on {name}", flush=True)


def _kernels_of(layer: Any) -> str:
    method = getattr(layer, "scheme", None) or layer.quant_method
    backend = getattr(getattr(method, "runner", None), "runner_backend", None)
    return str(getattr(backend, "value", None) or type(method).__name__)


HookRegistry.register(
    "sglang.srt.model_loader.loader.initialize_dummy_weights", draw_weights, HookType.REPLACE
)
HookRegistry.register(
    "sglang.srt.model_executor.model_runner.ModelRunner.load_model", describe_model, HookType.AFTER
)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
