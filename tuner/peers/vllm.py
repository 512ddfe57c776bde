"""The installed vLLM's Triton path: running it, and compiling it with no GPU."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from moe.tables.server_files import TILE_KEYS
from moe.tables.server_names import VLLM
from moe.tiles.gpu import Gpu
from moe.tiles.tile import Tile
from tuner.peers.common import (
    ServerExperts,
    entry_points,
    import_from,
    meta_quantize,
    settings,
)
from tuner.peers.formats import ServerFormat

_PACKAGE = "model_executor.layers.fused_moe"
VLLM_ACTIVATIONS = {
    "swiglu": "SILU",
    "geglu": "GELU",
    "geglu_tanh": "GELU_TANH",
    "relu2": "RELU2_NO_MUL",
    "swiglu_clamped": "SWIGLUOAI",
}


@cache
def load() -> SimpleNamespace:
    """vLLM's modules. Importing them takes seconds, so only a process that needs them does."""
    # Outside its own commands, vLLM leaves its logger to the caller.
    logging.getLogger("vllm").setLevel(os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR").upper())
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # Keep fp32 scales, as checkpoints do.
    calls = ("fused_experts", "try_get_optimal_moe_config", "get_config_file_name")
    return SimpleNamespace(
        package=import_from(VLLM, _PACKAGE, "override_config", "MoEActivation"),
        kernels=import_from(VLLM, f"{_PACKAGE}.fused_moe", *calls),
        config=import_from(VLLM, f"{_PACKAGE}.config", "fp8_w8a8_moe_quant_config"),
    )


def entry_of(tile: Tile, format: ServerFormat) -> dict[str, Any]:
    """A tile as vLLM's launcher takes it. The group-wise kernel's SPLIT_K has no default."""
    entry: dict[str, Any] = dict(zip(TILE_KEYS, settings(tile), strict=True))
    entry |= dict(getattr(tile, "options", ()))
    return entry | {"SPLIT_K": 1} if format.grouped else entry


class VllmExperts(ServerExperts):
    server = VLLM

    def _configure(self, activation: str, total_experts: int) -> None:
        self.vllm, local = load(), self.weights.shape.num_experts
        device = self.weights.values[1].device
        experts = torch.arange(total_experts, dtype=torch.int32, device=device)
        with entry_points(VLLM):
            self._options = {
                "activation": getattr(
                    self.vllm.package.MoEActivation, VLLM_ACTIVATIONS[activation]
                ),
                "global_num_experts": total_experts,
                "expert_map": experts.where(experts < local, -1) if local < total_experts else None,
                "quant_config": self._quant_config(),
            }

    def __call__(
        self, x: Tensor, ids: Tensor, topk_weights: Tensor, tile: Tile | None = None
    ) -> Tensor:
        """[T, H] -> [T, H], with `tile` or else vLLM's own choice. `ids` count over all ranks."""
        with self._forced(tile):
            return self.vllm.kernels.fused_experts(
                x, *self.weights.values, topk_weights, ids, **self._options
            )

    def file_name(self) -> str:
        shape = self.weights.shape
        return self.vllm.kernels.get_config_file_name(
            shape.num_experts,
            shape.intermediate_size,
            self.format.dtype,
            self.weights.blocks[0],
        )

    def own_entry(self, tokens: int, top_k: int) -> dict[str, Any]:
        kernels, dtype = self.vllm.kernels, self.format.dtype
        shapes = [weight.shape for weight in self.weights.values]
        with patch.object(kernels.envs, "VLLM_TUNED_CONFIG_FOLDER", None):
            kernels.get_moe_configs.cache_clear()
            entry = kernels.try_get_optimal_moe_config(
                *shapes, top_k, dtype, tokens, self.weights.blocks[0]
            )
            kernels.get_moe_configs.cache_clear()
        if not self.format.grouped:
            return entry
        # The rule leaves two of the blocks to the launcher.
        return entry | kernels.get_moe_wna16_block_config(
            entry, False, tokens * top_k, 0, 0, 0, 0, top_k, entry["BLOCK_SIZE_M"]
        )

    def compile(self, x: Tensor, ids: Tensor, topk_weights: Tensor, tile: Tile, gpu: Gpu) -> None:
        """vLLM's own launch code runs, so the binaries are the very ones that a real call needs."""
        kernels = self.vllm.kernels

        def quantize(A: Tensor, quant_dtype: Any, per_act_token_quant: bool, **rest: Any) -> Any:
            if quant_dtype is None:
                return A, None
            depth = rest["block_shape"][1] if rest["block_shape"] else 0
            return meta_quantize(A, quant_dtype, depth, per_act_token_quant)

        values = [weight.as_subclass(_OnGpu) for weight in self.weights.values]
        stand_ins: dict[str, Any] = {
            "moe_kernel_quantize_input": quantize,
            "apply_moe_activation": _nothing,
        }
        with (
            entry_points(VLLM),
            as_if_on(gpu),
            patch.multiple(kernels, **stand_ins),
            patch.multiple(kernels.ops, moe_align_block_size=_nothing, moe_sum=_nothing),
            patch.object(self.weights, "values", values),
            patch.dict(self._options, quant_config=self._quant_config()),  # with `gpu`'s fp8 type
        ):
            self(x, ids, topk_weights, tile)

    @contextmanager
    def _forced(self, tile: Tile | None) -> Iterator[None]:
        if tile is None:
            yield
            return
        with ExitStack() as stack:
            # `override_config` does not restore its value after an exception, so it never sees one.
            override = self.vllm.package.override_config(entry_of(tile, self.format))
            override.__enter__()
            stack.callback(override.__exit__, None, None, None)
            if self.format.grouped:
                # A server always runs the Triton kernel; only this function has a CUDA one too.
                stack.enter_context(
                    patch.object(self.vllm.kernels, "should_moe_wna16_use_cuda", _nothing)
                )
            yield

    def _quant_config(self) -> Any:
        config, scales, block = self.vllm.config, self.weights.scales, self.weights.blocks[0]
        biases = dict(zip(("w1_bias", "w2_bias"), self.weights.biases, strict=True))
        if self.format.grouped:
            make = getattr(config, f"{self.format.dtype}_moe_quant_config")
            return make(*scales, block_shape=block)
        if scales[0] is None:
            return None if biases["w1_bias"] is None else config.biased_moe_quant_config(**biases)
        return config.fp8_w8a8_moe_quant_config(
            *scales,
            *self.weights.input_scales,
            per_act_token_quant=self.format.per_channel,
            per_out_ch_quant=self.format.per_channel,
            block_shape=block,
            **biases,
        )


@contextmanager
def as_if_on(gpu: Gpu) -> Iterator[None]:
    """Make vLLM's look-up and launch code act as on `gpu`, on tensors of any device."""
    kernels = load().kernels
    with entry_points(VLLM):
        platform = type(kernels.current_platform)
        capability = import_from(VLLM, "platforms.interface").DeviceCapability
        direct, forget = kernels.fused_experts_impl, kernels.enable_swap_ab.cache_clear
    facts = {
        "is_cuda": not gpu.is_amd,
        "is_rocm": gpu.is_amd,
        "is_integrated_gpu": False,
        "fp8_dtype": gpu.fp8_dtype,
        "get_device_name": gpu.name,
        "get_device_capability": capability(*divmod(gpu.capability or 94, 10)),
    }
    answers: dict[str, Any] = {
        name: staticmethod(lambda *_, _fact=fact, **__: _fact) for name, fact in facts.items()
    }
    with patch.multiple(platform, **answers), patch.object(torch.ops.vllm, "fused_experts", direct):
        forget()
        try:
            yield
        finally:
            forget()


class _OnGpu(Tensor):
    """A meta tensor that claims a GPU: vLLM loads only such weights through a descriptor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    device = property(lambda _: torch.device("cuda"))  # type: ignore[assignment]


def _nothing(*args: Any, **options: Any) -> None:
    return None
