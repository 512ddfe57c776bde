"""The installed SGLang's Triton path: running it, and compiling it with no GPU."""

import os
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton.language as tl
from torch import Tensor

from moe.runtime.launch import cdiv
from moe.tables.server_names import SGLANG
from moe.tiles.gpu import Gpu
from tuner.peers.common import (
    ServerExperts,
    ServerTile,
    entry_points,
    import_from,
    meta_quantize,
)

_RUNNER = "srt.layers.moe.moe_runner"
_ACTIVATIONS: dict[str, dict[str, Any]] = {
    "swiglu": {"activation": "silu"},
    "geglu": {"activation": "gelu"},
    "relu2": {"activation": "relu2", "is_gated": False},
    "swiglu_clamped": {"activation": "silu", "gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0},
}


@cache
def load() -> SimpleNamespace:
    """SGLang's modules, set up as if a server had started with its default arguments."""
    modules = SimpleNamespace(
        runner=import_from(SGLANG, _RUNNER, "MoeRunnerConfig"),
        package=import_from(SGLANG, f"{_RUNNER}.triton_utils", "override_config", "fused_experts"),
        kernels=import_from(
            SGLANG, "kernels.ops.moe.fused_moe_triton_kernels", "invoke_fused_moe_kernel"
        ),
    )
    with entry_points(SGLANG):
        import_from(SGLANG, "srt.runtime_context").get_context().override_server_args().install()
    return modules


class SglangExperts(ServerExperts):
    server = SGLANG

    def _configure(self, activation: str, total_experts: int) -> None:
        self.sglang, self._switches = load(), self.format.switches()
        with entry_points(SGLANG):
            # A server runs it in place, and a separate output would need a process group.
            self._config = self.sglang.runner.MoeRunnerConfig(
                num_experts=total_experts,
                num_local_experts=self.weights.shape.num_experts,
                inplace=True,
                **_ACTIVATIONS[activation],
            )

    def __call__(self, x: Tensor, ids: Tensor, topk_weights: Tensor, tile: ServerTile) -> Tensor:
        """[T, H] -> [T, H]. An id of -1 is another rank's expert."""
        weights, package = self.weights, self.sglang.package
        # With no `_down` file, a server gives the second GEMM the same entry, `USE_TMA` included.
        with package.override_config(tile.to_json(), tile.to_json()):
            return package.fused_experts(
                x.clone(),
                *weights.values,
                (topk_weights, ids, None),
                self._config,
                *weights.biases,
                w1_scale=weights.scales[0],
                w2_scale=weights.scales[1],
                a1_scale=weights.input_scales[0],
                a2_scale=weights.input_scales[1],
                block_shape=weights.blocks[0],
                w2_block_shape=None
                if weights.blocks[0] == weights.blocks[1]
                else weights.blocks[1],
                **self._switches,
            )

    def file_name(self) -> str:
        experts, _, size = self.weights.values[1].shape
        return self.sglang.package.get_config_file_name(
            experts, size, self.format.dtype, self.weights.blocks[0], self.format.per_channel
        )

    def own_entry(self, tokens: int, top_k: int) -> dict[str, Any]:
        weights = self.weights
        with patch.dict(os.environ):
            os.environ.pop("SGLANG_MOE_CONFIG_DIR", None)
            return self.sglang.package.try_get_optimal_moe_config(
                *(weight.shape for weight in weights.values),
                top_k,
                self.format.dtype,
                tokens,
                block_shape=weights.blocks[0],
                per_channel_quant=self.format.per_channel,
            )

    def compile(
        self, x: Tensor, ids: Tensor, topk_weights: Tensor, tile: ServerTile, gpu: Gpu
    ) -> None:
        """Launch both GEMMs on meta tensors, as on `gpu`, without touching any device."""

        def by_group(x: Tensor, depth: int) -> Any:
            return meta_quantize(x, gpu.fp8_dtype, depth, True)

        stand_ins: dict[str, Any] = {
            "per_token_group_quant_fp8": by_group,
            "sglang_per_token_group_quant_fp8": by_group,
            "scaled_fp8_quant": lambda x, _, use_per_token_if_dynamic: meta_quantize(
                x, gpu.fp8_dtype, 0, use_per_token_if_dynamic
            ),
            "should_enable_swap_ab": lambda m, n: gpu.capability == 90 and m < 64 <= n,
            "is_arch_support_pdl": lambda: gpu.has_dependent_launch,
        }
        hidden = x.new_empty(ids.numel(), self.weights.shape.intermediate_size)
        with entry_points(SGLANG), patch.multiple(self.sglang.kernels, **stand_ins):
            self._launch(0, x, ids, topk_weights, tile)
            self._launch(1, hidden, ids, topk_weights, tile)

    def _launch(
        self, gemm: int, x: Tensor, ids: Tensor, topk_weights: Tensor, tile: ServerTile
    ) -> None:
        weights, (tokens, top_k) = self.weights, ids.shape
        values, block, entry = weights.values[gemm], weights.blocks[gemm], tile.to_json()
        if block and self.format.block_scaled:
            entry["BLOCK_SIZE_K"] = min(tile.block_k, block[1])
        descriptors, config = entry.pop("USE_TMA", False), self._config
        options = {"a_use_tma": descriptors, "router_topk": top_k}
        if gemm == 0:
            options = {"swiglu_alpha": config.gemm1_alpha, "swiglu_limit": config.gemm1_clamp_limit}
            options["c_sorted"] = descriptors
        # The sorted ids get their real length, since Triton specialises on whether 16 divides it.
        rows = ids.numel() + min(ids.numel(), len(values) + 1) * (tile.block_m - 1)
        order = ids.new_empty(4 * cdiv(rows, 4))
        self.sglang.kernels.invoke_fused_moe_kernel(
            x,
            values,
            weights.biases[gemm],
            x.new_empty(tokens, top_k, values.shape[1]),
            None,
            weights.scales[gemm],
            None,
            topk_weights,
            ids,
            order,
            ids.new_empty(cdiv(rows, tile.block_m)),
            ids.new_empty(1),
            gemm == 1,
            1 if gemm else top_k,
            entry,
            tl.bfloat16 if x.dtype == torch.bfloat16 else tl.float16,
            block_shape=block,
            b_use_tma=descriptors,
            **options,
            **self._switches,
        )
