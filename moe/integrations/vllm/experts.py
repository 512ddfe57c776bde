"""`fused_experts` as the experts of vLLM's modular kernel."""

from typing import Any

import torch
import vllm.envs
from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    FusedMoEQuantConfig,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.platforms import current_platform

from moe.functional import fused_experts
from moe.integrations.serving import NAMES
from moe.integrations.serving.expert_map import local_ids
from moe.integrations.serving.schemes import FP8_BLOCK_SIDES
from moe.integrations.serving.warmup import warm_up
from moe.integrations.vllm import activations
from moe.integrations.vllm.weights import LayerWeights
from moe.runtime.launch import INTERPRETED

_ROW_SCHEMES = (
    (keys.kFp8StaticChannelSym, keys.kFp8DynamicTokenSym),
    (keys.kFp8StaticTensorSym, keys.kFp8DynamicTokenSym),
    (keys.kFp8StaticTensorSym, keys.kFp8StaticTensorSym),
)

_log = init_logger("vllm.moe")


class MoeExperts(modular_kernel.FusedMoEExpertsModular):
    # `interface` checks that every other method has the signature of vLLM's.
    OWN_METHODS = ("arguments", "warm_up")
    # The parameters' addresses, and the arguments that stay valid while those do not change.
    _bound: tuple[list[int], dict[str, Any]] | None = None

    @staticmethod
    def is_supported_config(
        cls: Any,
        moe_config: FusedMoEConfig,
        weight_key: keys.QuantKey | None,
        activation_key: keys.QuantKey | None,
        activation_format: modular_kernel.FusedMoEActivationFormat,
    ) -> tuple[bool, str | None]:
        if moe_config.moe_backend not in NAMES:
            return False, "it runs only when --moe-backend names it"
        if unsupported := _unsupported(moe_config):
            return False, f"kernel does not support {unsupported}"
        return modular_kernel.FusedMoEExperts.is_supported_config(
            cls, moe_config, weight_key, activation_key, activation_format
        )

    @staticmethod
    def _supports_current_device() -> bool:
        on_gpu = current_platform.is_cuda_alike() and current_platform.has_device_capability(80)
        return on_gpu or INTERPRETED

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        return activation.value in activations.NAMES

    @staticmethod
    def executed_activation_key(
        weight_key: keys.QuantKey | None, activation_key: keys.QuantKey | None
    ) -> keys.QuantKey | None:
        """Where vLLM would find one scale for a whole batch, we find one for each token."""
        dynamic = activation_key is not None and not activation_key.scale.static
        per_token = dynamic and weight_key == keys.kFp8StaticTensorSym
        return keys.kFp8DynamicTokenSym if per_token else activation_key

    @staticmethod
    def _supports_quant_scheme(
        weight_key: keys.QuantKey | None, activation_key: keys.QuantKey | None
    ) -> bool:
        """Only the fp8 oracle asks. `kinds` has the other schemes."""
        if weight_key is None or activation_key != keys.kFp8Dynamic128Sym:
            return (weight_key, activation_key) in ((None, None), *_ROW_SCHEMES)
        block = weight_key.scale.group_shape
        fits = set(block) <= set(FP8_BLOCK_SIDES)
        return fits and weight_key == keys.create_fp8_quant_key(True, block)

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: FusedMoEParallelConfig) -> bool:
        """The other dispatchers quantise the rows, or lay them out by expert."""
        return (
            not moe_parallel_config.use_all2all_kernels
            or moe_parallel_config.use_ag_rs_all2all_kernels
            or moe_parallel_config.use_deepep_ht_kernels
            or moe_parallel_config.use_deepep_v2_kernels
        )

    @staticmethod
    def _supports_expert_bias() -> bool:
        return True

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True

    @staticmethod
    def activation_format() -> modular_kernel.FusedMoEActivationFormat:
        return modular_kernel.FusedMoEActivationFormat.PaddedStandard

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def finalize_weight_and_reduce_impl(self) -> modular_kernel.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self,
        M: int,
        N: int,
        K: int,
        topk: int,
        global_num_experts: int,
        local_num_experts: int,
        expert_tokens_meta: Any,
        activation: MoEActivation,
    ) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        return (0,), (0,), (M, K)  # vLLM's profiling run sees what the pass allocates.

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: MoEActivation,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        if self.post_gemm2_hook is not None:
            raise NotImplementedError(
                "this model works on each expert's output before their sum, which --moe-backend "
                f"{self.moe_config.moe_backend} cannot do: drop the flag"
            )
        if apply_router_weight_on_input:  # The prepare step has applied them.
            topk_weights = torch.ones_like(topk_weights)
        fused_experts(
            hidden_states,
            topk_ids=topk_ids.int() if expert_map is None else local_ids(topk_ids, expert_map),
            topk_weights=topk_weights.float(),
            out=output,
            **self.arguments(expert_map),
        )

    def arguments(self, expert_map: Tensor | None) -> dict[str, Any]:
        """The arguments of `fused_experts` that do not change from call to call."""
        weights: LayerWeights = self.quant_config.layer_weights
        tensors = [it for it in weights.layer._parameters.values() if it is not None]
        addresses = [it.data_ptr() for it in tensors]
        if self._bound is not None and self._bound[0] == addresses:
            return self._bound[1]
        arguments = self.warm_up(expert_map)
        # An offloader passes plain copies, which must not outlive the call.
        if all(isinstance(it, torch.nn.Parameter) for it in tensors):
            self._bound = addresses, arguments
        return arguments

    def warm_up(self, expert_map: Tensor | None) -> dict[str, Any]:
        """Compile the kernels of every token count, and return the arguments that they are for."""
        config, weights = self.moe_config, self.quant_config.layer_weights
        down = weights.weight("w2")
        arguments = {
            "gate_up": weights.weight("w13"),
            "down": down,
            "activation": activations.translate(config.activation, self.activation_config),
            "interleaved": config.activation == activations.INTERLEAVED
            and not weights.deinterleaves,
            "gate_up_bias": weights.bias("w13"),
            "down_bias": weights.bias("w2"),
            "total_experts": max(config.num_experts, down.shape[0]),
            "batch_invariant": bool(vllm.envs.VLLM_BATCH_INVARIANT),
        }
        # Dispatchers bring other ranks' tokens, and some pad them.
        gathers = config.dp_size * config.pcp_size > 1 or config.is_sequence_parallel
        max_tokens = None if gathers else config.max_num_tokens
        warm_up(arguments, config.experts_per_token, config.in_dtype, max_tokens, _log)
        if expert_map is not None and self._bound is None:
            for dtype in (torch.int32, torch.int64):
                local_ids(expert_map.new_zeros(1, 1, dtype=dtype), expert_map)
        return arguments


def _unsupported(config: FusedMoEConfig) -> str | None:
    """Name what the kernels cannot run, where vLLM has no `_supports_*` question for it."""
    if config.in_dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"{config.in_dtype} activations"
    if config.activation.value in activations.NAMES:
        parameters = ApplyMoEActivationConfig.from_configs(config, FusedMoEQuantConfig.make())
        try:
            activations.translate(config.activation, parameters)
        except ValueError as error:
            return f"the activation ({error})"
    return None
