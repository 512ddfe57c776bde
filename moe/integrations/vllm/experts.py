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

from moe.formats.fp8 import DTYPES as FP8_DTYPES
from moe.formats.weight import QuantizedWeight, Weight
from moe.functional import fused_experts, gather_experts, warmup_experts
from moe.integrations.serving.expert_map import local_ids
from moe.integrations.vllm import activations
from moe.integrations.vllm.plugin import NAMES
from moe.runtime.launch import INTERPRETED
from moe.tables.lookup import table_paths
from moe.tiles.gpu import Gpu

BLOCK_SIDES = {32, 64, 128}
_ROW_SCHEMES = (
    (keys.kFp8StaticChannelSym, keys.kFp8DynamicTokenSym),
    (keys.kFp8StaticTensorSym, keys.kFp8DynamicTokenSym),
    (keys.kFp8StaticTensorSym, keys.kFp8StaticTensorSym),
)

_log = init_logger("vllm.moe")
_warmed: set[tuple[Any, ...]] = set()  # A model's layers share their kernels.


class MoeExperts(modular_kernel.FusedMoEExpertsModular):
    # The other methods must match vLLM's.
    OWN_METHODS = ("_arguments", "_weight", "_current", "_warm_up")
    _bound: tuple[Tensor, Tensor, MoEActivation, dict[str, Any]] | None = None
    _layer: Any = None
    _names: dict[int, str]  # of the layer's parameters, by the identity that they had as it loaded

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
        if unsupported := _unsupported(moe_config, weight_key):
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
        if weight_key is None or activation_key != keys.kFp8Dynamic128Sym:
            return (weight_key, activation_key) in ((None, None), *_ROW_SCHEMES)
        block = weight_key.scale.group_shape
        return set(block) <= BLOCK_SIDES and weight_key == keys.create_fp8_quant_key(True, block)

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

    def process_weights_after_loading(self, layer: Any) -> None:
        """No weight is kept: in a reload these parameters are temporary."""
        config, self._layer = self.moe_config, layer
        self._names = {id(it): name for name, it in layer.named_parameters(recurse=False)}
        arguments = self._arguments(layer.w13_weight, layer.w2_weight, config.activation)
        self._warm_up(arguments, config.experts_per_token, layer.expert_map)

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
        if (bound := self._bound) and bound[0] is w1 and bound[1] is w2 and bound[2] is activation:
            arguments = bound[3]
        else:
            arguments = self._arguments(w1, w2, activation)
            self._warm_up(arguments, topk_ids.shape[1], expert_map)
            if isinstance(w1, torch.nn.Parameter):  # An offloader's copy must not outlive the call.
                self._bound = w1, w2, activation, arguments
        if apply_router_weight_on_input:  # The prepare step has applied them.
            topk_weights = torch.ones_like(topk_weights)
        fused_experts(
            hidden_states,
            topk_ids=topk_ids.int() if expert_map is None else local_ids(topk_ids, expert_map),
            topk_weights=topk_weights.float(),
            out=output,
            **arguments,
        )

    def _arguments(self, w1: Tensor, w2: Tensor, activation: MoEActivation) -> dict[str, Any]:
        """For `fused_experts`. All tensors are vLLM's own or views, so its updates show."""
        return {
            "gate_up": self._weight(w1, self.w1_scale, self.a1_scale),
            "down": self._weight(w2, self.w2_scale, self.a2_scale),
            "activation": activations.translate(activation, self.activation_config),
            "interleaved": activation == activations.INTERLEAVED,
            "gate_up_bias": self._current(self.w1_bias),
            "down_bias": self._current(self.w2_bias),
            "total_experts": max(self.moe_config.num_experts, len(w1)),
            "batch_invariant": bool(vllm.envs.VLLM_BATCH_INVARIANT),
        }

    def _weight(self, values: Tensor, scales: Tensor | None, input_scale: Tensor | None) -> Weight:
        scales, input_scale = self._current(scales), self._current(input_scale)
        if scales is None:
            return values
        if values.dtype not in FP8_DTYPES:
            return QuantizedWeight(values, scales, "bf12")
        if self.block_shape:
            return QuantizedWeight(values, scales, "fp8")
        format = "fp8_tensor" if self.w2_scale.numel() == len(values) else "fp8_channel"
        scales = scales.view(len(values), -1, 1)
        return QuantizedWeight(values, scales, format, input_scale=input_scale)

    def _current(self, tensor: Tensor | None) -> Tensor | None:
        """A reload makes the fp8 config from temporaries, and then restores the layer's own."""
        name = None if self._layer is None else self._names.get(id(tensor))
        return getattr(self._layer, name) if name else tensor

    def _warm_up(self, arguments: dict[str, Any], top_k: int, expert_map: Tensor | None) -> None:
        """Compile the kernels of every token count, before the KV cache takes the free memory."""
        config = self.moe_config
        layout = ("gate_up", "down", "activation", "total_experts", "interleaved")
        experts = gather_experts(**{name: arguments[name] for name in layout})
        shape, device = experts.shape(top_k), experts.down.values.device
        # Dispatchers bring other ranks' tokens, and some pad them.
        gathers = config.dp_size * config.pcp_size > 1 or config.is_sequence_parallel
        max_tokens = None if gathers else config.max_num_tokens
        plain = tuple(it for it in arguments.values() if not isinstance(it, Weight))
        key = shape, device, config.in_dtype, max_tokens, plain, self.a1_scale is None
        if key in _warmed:
            return
        x = torch.empty(1, shape.hidden_size, dtype=config.in_dtype, device="meta")
        ids = torch.empty(1, top_k, dtype=torch.int32, device="meta")
        count = warmup_experts(
            x, topk_ids=ids, topk_weights=ids.float(), max_tokens=max_tokens, **arguments
        )
        if expert_map is not None:
            for dtype in (torch.int32, torch.int64):
                local_ids(expert_map.new_zeros(1, 1, dtype=dtype), expert_map)
        tables = ", ".join(map(str, table_paths(shape, Gpu.of(device)))) or "the cost model"
        _log.info("moe compiled %d %s kernels, with tiles from %s", count, shape.format, tables)
        _warmed.add(key)


def _unsupported(config: FusedMoEConfig, weight_key: keys.QuantKey | None) -> str | None:
    """What vLLM's `_supports_*` questions leave out."""
    if config.in_dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"{config.in_dtype} activations"
    if weight_key is not None and vllm.envs.VLLM_STRICT_QUANT_SCHEME:
        return "VLLM_STRICT_QUANT_SCHEME=1, since some of its tiles do not quantise activations"
    if config.activation.value in activations.NAMES:
        parameters = ApplyMoEActivationConfig.from_configs(config, FusedMoEQuantConfig.make())
        try:
            activations.translate(config.activation, parameters)
        except ValueError as error:
            return f"the activation ({error})"
    return None
