"""What we change in a quantisation method of vLLM's. Its weights and its loaders stay its own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.utils import is_weights_pre_processed, move_parameter, replace_parameter

from moe.formats.registry import FORMATS
from moe.formats.scale_checks import shared_input_scale
from moe.formats.weight import QuantizedWeight, Weight, quantize
from moe.integrations.serving import A8
from moe.integrations.serving.backends import balancer_refusal, served_format, unchanged_reason
from moe.integrations.serving.layout import padded_intermediate
from moe.integrations.serving.packing import harmed_by_update, pack_layer
from moe.integrations.serving.schemes import PROJECTIONS
from moe.integrations.vllm import activations, updates
from moe.integrations.vllm.experts import MoeExperts
from moe.integrations.vllm.kinds import Kind, loaded_fp8_kind
from moe.integrations.vllm.routing import take_over_routing
from moe.integrations.vllm.weights import SHRINKING, LayerWeights

# vLLM deletes this flag of a layer whenever it has loaded all the weights afresh.
CONVERTED = "_already_called_process_weights_after_loading"

_log = init_logger("vllm.moe")


def adopt(method: Any, kind: Kind) -> Any:
    """Make a method that vLLM has just built prepare its weights for our experts."""
    method.__class__ = _subclass(method.__class__, kind.is_weight_only)
    method.kind, method.layer_weights, method.experts_cls = kind, None, MoeExperts
    method.bypasses_loaders = (
        method.moe.activation == activations.INTERLEAVED or model_family().startswith("inkling")
    )
    if not kind.is_fp8:
        method.supports_pre_processed_weights = True
    engine = get_current_vllm_config_or_none()
    offload = engine and engine.offload_config
    method.offloads = bool(
        offload and (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size)
    )
    method.starts_from_dummies = bool(engine and engine.load_config.load_format == "dummy")
    if kind.is_weight_only and engine and isinstance(engine.additional_config, dict):
        # vLLM's own kernels pad H in the compiled graph, so its cache must tell the two apart.
        engine.additional_config["moe_runs_weight_only_experts"] = True
    return method


def model_family() -> str:
    """The `model_type` of the model that vLLM is building, if there is one."""
    engine = get_current_vllm_config_or_none()
    return engine.model_config.hf_text_config.model_type if engine and engine.model_config else ""


@functools.cache
def _subclass(theirs: type, weight_only: bool) -> type:
    """It keeps its parent's name, by which vLLM's loaders recognise a method."""
    # Python changes an object's class only to one whose first base descends from the old class.
    first = type(theirs.__name__, (theirs,), {"__module__": __name__})
    ours = (WeightOnly, Served) if weight_only else (Served,)
    return type(theirs.__name__, (first, *ours, theirs), {"__module__": __name__})


def _share_input_scales(layer: Any) -> None:
    """vLLM takes the largest static scale, even one that calibration left unset."""
    for projection in PROJECTIONS:
        scales = getattr(layer, f"{projection}_input_scale", None)
        if scales is not None and not is_weights_pre_processed():
            scales.data.fill_(shared_input_scale(scales)[0])


def _check_scales(layer: Any, weight_of: Callable[[str], Weight]) -> None:
    config = layer.moe_config
    numbering = f" (with EP rank {config.ep_rank}'s experts numbered from 0)" * config.use_ep
    for projection, name in PROJECTIONS.items():
        if isinstance(weight := weight_of(projection), QuantizedWeight):
            weight.check_scales(f"{name} of {layer.layer_name}{numbering}")


class Served(FusedMoEMethodBase):
    """A mixin for every method that we take over."""

    kind: Kind
    layer_weights: LayerWeights | None
    offloads: bool
    starts_from_dummies: bool
    bypasses_loaders: bool  # gpt-oss and Inkling copy straight into their experts' parameters.
    moe: Any
    moe_kernel: Any
    moe_quant_config: Any

    @property
    def reloads_by_layer(self) -> bool:
        """Whether to forgo vLLM's direct reload, which keeps the checkpoint's storage.

        A layerwise reload sees only what passes through the parameters' loaders.
        """
        shrinks = self._wanted_format() in SHRINKING and self._packing_refusal() is None
        return shrinks and not self.bypasses_loaders

    def process_weights_after_loading(self, layer: Any) -> None:
        """It runs again after each reload, whose results land in the first run's tensors."""
        if getattr(layer, CONVERTED, False):
            return
        if self.kind.is_fp8:
            _share_input_scales(layer)
            super().process_weights_after_loading(layer)
        elif self.kind.online is not None and not is_weights_pre_processed():
            self._quantize(layer)
        if (values := self.kind.names["values"]) != "weight":
            for projection in PROJECTIONS:
                move_parameter(layer, f"{projection}_{values}", f"{projection}_weight")
        first = self.layer_weights is None
        if self.layer_weights is None:
            self.layer_weights = self._convert_first(layer)
        elif not is_weights_pre_processed():
            self._convert_again(self.layer_weights)
        weights = self.layer_weights
        if weights.differs or self.kind.online is not None:
            setattr(layer, CONVERTED, True)
            updates.convert_later_loads(weights)
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            tables = layer._expert_routing_tables()
            self.moe_kernel = make_moe_kernel(self.moe_quant_config, self.moe, MoeExperts, tables)
        # Elastic EP builds new experts from this config, and calls no hook on them.
        self.moe_quant_config.layer_weights = weights
        if first:
            self.moe_kernel.fused_experts.warm_up(layer.expert_map)
            take_over_routing(layer)

    def _wanted_format(self) -> str:
        asks = self.kind.activations == torch.float8_e4m3fn
        return served_format(self.moe.moe_backend, self.kind.scheme.format, asks)

    def _packing_refusal(self) -> str | None:
        """Why the experts cannot take the format that the back end's name asks for."""
        config, stored, wanted = self.moe, self.kind.scheme.format, self._wanted_format()
        if wanted == stored:
            return unchanged_reason(config.moe_backend, stored)
        if wanted not in SHRINKING:
            return None
        if self.offloads:
            return "weights are offloaded"
        if config.hidden_dim != config.hidden_dim_unpadded or (
            config.intermediate_size_per_partition
            != config.intermediate_size_per_partition_unpadded
            and not config.tp_shard_with_padding
            and not getattr(self, "uses_meta_device", False)
        ):
            return "vLLM pads them with values that it leaves unset"
        return balancer_refusal(wanted) if config.moe_parallel_config.enable_eplb else None

    def _convert_first(self, layer: Any) -> LayerWeights:
        """Decide the layer's format, which it then keeps."""
        if self.kind.is_fp8:
            self.kind = loaded_fp8_kind(layer, self.moe_quant_config)
        stored, wanted = self.kind.scheme.format, self._wanted_format()
        deinterleave = self.kind.is_weight_only and self.moe.activation == activations.INTERLEAVED
        in_format = functools.partial(LayerWeights, layer, self.kind, deinterleave=deinterleave)
        if reason := self._packing_refusal():
            self._say("unchanged" if self.moe.moe_backend == A8 else "without packing them", reason)
            wanted = stored
        if is_weights_pre_processed() and wanted in SHRINKING:  # Another process has decided.
            return in_format(stored if layer.w2_weight.dtype in FORMATS[stored].dtypes else wanted)
        weights = in_format(stored)
        if not is_weights_pre_processed():
            weights.convert()
            if not self.starts_from_dummies:
                _check_scales(layer, weights.weight)
        if wanted == stored:
            return weights
        *packed, reason = pack_layer(weights.weight("w13"), weights.weight("w2"), wanted)
        if reason:
            where = f" of {layer.layer_name}" if wanted in SHRINKING else ""
            self._say(f"in {stored}", reason, where)
            return weights
        weights = in_format(wanted)
        if weights.shrinks:
            self._store(weights, packed)
        return weights

    def _store(self, weights: LayerWeights, packed: list[Any]) -> None:
        weights.store(*packed)
        packed.clear()
        values = weights.layer.w2_weight
        if values.untyped_storage().nbytes() > values.nbytes:
            _log.warning_once(
                "vLLM's direct weight reload keeps room for unpacked experts, so --moe-backend %s "
                "frees no memory. VLLM_RELOAD_MODE=layerwise frees it, but cannot update gpt-oss "
                "or Inkling, or take the sharded_rdt transfer.",
                self.moe.moe_backend,
            )
        if values.is_cuda:  # The driver gets each layer's memory back before the next is packed.
            torch.cuda.empty_cache()

    def _convert_again(self, weights: LayerWeights) -> None:
        """CUDA graphs hold the format's kernels, so an update that suits it less only warns."""
        if weights.format == "fp7":
            _check_scales(weights.layer, weights.as_loaded)
            *packed, reason = pack_layer(weights.as_loaded("w13"), weights.as_loaded("w2"), "fp7")
            if reason is None:
                weights.store(*packed)
                return
            _log.warning("%s", harmed_by_update(weights.layer.layer_name, reason))
        weights.convert()
        if not weights.shrinks:
            _check_scales(weights.layer, weights.weight)

    def _quantize(self: Any, layer: Any) -> None:
        """Carry out vLLM's online quantisation with our quantisers."""
        kind = self.kind

        def both(*projections: Tensor) -> tuple[Tensor, ...]:
            quantized = (quantize(it, kind.scheme.format, **kind.online) for it in projections)
            return tuple(getattr(weight, field) for weight in quantized for field in kind.names)

        names = [f"{it}_{name}" for it in PROJECTIONS for name in kind.names.values()]
        for name, tensor in zip(names, self.quantize_weights(layer, both), strict=True):
            replace_parameter(layer, name, tensor)
        self.release_requantization_source_weights(layer)

    def _say(self, how: str, reason: str, where: str = "") -> None:
        backend = self.moe.moe_backend
        _log.warning_once("--moe-backend %s runs experts%s %s: %s.", backend, where, how, reason)


class WeightOnly(Served):
    """A mixin for the methods whose sizes and quant config depend on vLLM's choice of kernel."""

    @property
    def supports_eplb(self) -> bool:
        return True

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        """Some methods make no biases, and vLLM's loader would then skip the checkpoint's."""
        sizes = num_experts, hidden_size, intermediate_size_per_partition
        super().create_weights(layer, *sizes, params_dtype, **extra_weight_attrs)
        if not self.moe.has_bias or self.kind.online is not None or hasattr(layer, "w2_bias"):
            return
        rows = self.moe.w13_num_shards * intermediate_size_per_partition, hidden_size
        for projection, count in zip(PROJECTIONS, rows, strict=True):
            bias: Any = Parameter(torch.zeros(num_experts, count, dtype=params_dtype), False)
            bias.weight_loader = extra_weight_attrs["weight_loader"]
            layer.register_parameter(f"{projection}_bias", bias)

    def maybe_roundup_sizes(
        self,
        hidden_size: int,
        intermediate_size_per_partition: int,
        act_dtype: torch.dtype,
        moe_parallel_config: Any,
    ) -> tuple[int, int]:
        """Only the mxfp4 methods fill their tensors with zeros, and so may be padded."""
        hidden, inner = FusedMoEMethodBase.maybe_roundup_sizes(
            self, hidden_size, intermediate_size_per_partition, act_dtype, moe_parallel_config
        )
        format = self.kind.scheme.format
        return hidden, padded_intermediate(format, inner) if format == "mxfp4" else inner

    def get_fused_moe_quant_config(self, layer: Any) -> FusedMoEQuantConfig:
        """It names no scales, so that vLLM's dispatchers leave the activations alone."""
        return FusedMoEQuantConfig.make(
            gemm1_alpha=layer.swiglu_alpha,
            gemm1_beta=layer.swiglu_beta,
            gemm1_clamp_limit=layer.swiglu_limit,
        )
