"""vLLM's quantisation methods that we take over: the scheme of each, and its tensors' names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from moe.formats.base import Extent
from moe.integrations.serving import schemes
from moe.integrations.serving.schemes import Scheme

_PLAIN_NAMES = {"values": "weight", "scales": "weight_scale"}
_PACKED_NAMES = {"values": "weight_packed", "scales": "weight_scale"}
_GPTQ_NAMES = {"values": "qweight", "scales": "scales"}


@dataclass(frozen=True)
class Kind:
    """How one of vLLM's methods holds a layer's experts once they have loaded."""

    scheme: Scheme
    # For each field of `Loaded`, the parameter's name after "w13_" or "w2_".
    names: Mapping[str, str] = field(default_factory=lambda: _PLAIN_NAMES)
    block: Extent = (0, 0)
    activations: Any = None  # The dtype that the checkpoint wants them quantised to, if any.
    online: Mapping[str, Any] | None = None  # If set, `quantize` gets these options at loading.
    declined: str | None = None

    @property
    def is_fp8(self) -> bool:
        """Whether it is an fp8 scheme, whose weights vLLM itself prepares for a plugin."""
        return self.scheme in (schemes.FP8_BLOCK, schemes.FP8_CHANNEL, schemes.FP8_TENSOR)

    @property
    def is_weight_only(self) -> bool:
        return not self.is_fp8 and self.scheme not in schemes.UNQUANTIZED.values()


def kind_of(method: Any) -> Kind | None:
    """A subclass counts as its parent unless it prepares the weights in a way of its own."""
    owner = next(it for it in type(method).__mro__ if "process_weights_after_loading" in vars(it))
    if not owner.__module__.startswith("vllm.model_executor.layers."):
        return None
    if row := _ROWS.get(owner.__name__):
        return row(method)
    return _fp8(method) if hasattr(method, "fp8_backend") else None


def loaded_fp8_kind(layer: Any, config: Any) -> Kind:
    """Only the quant config that vLLM makes after loading tells its fp8 schemes apart."""
    scales = "weight_scale_inv" if hasattr(layer, "w2_weight_scale_inv") else "weight_scale"
    names = {"values": "weight", "scales": scales}
    if config.block_shape:
        return Kind(schemes.FP8_BLOCK, names)
    if config.w2_scale.numel() != len(layer.w2_weight):
        return Kind(schemes.FP8_CHANNEL, names)
    static = {} if config.a1_scale is None else {"input_scale": "input_scale"}
    return Kind(schemes.FP8_TENSOR, names | static)


def _unquantized(method: Any) -> Kind:
    scheme = schemes.UNQUANTIZED.get(method.moe.in_dtype, schemes.FP32)  # Others are declined.
    return Kind(scheme, {"values": "weight"})


def _fp8(method: Any) -> Kind:
    # compressed-tensors tells the oracle 128 x 128, whatever the checkpoint has.
    block = getattr(method, "moe_block_shape", None) or getattr(method, "weight_block_size", None)
    if not block:
        return Kind(schemes.FP8_TENSOR, activations=torch.float8_e4m3fn)
    return Kind(schemes.FP8_BLOCK, block=(block[0], block[1]), activations=torch.float8_e4m3fn)


def _dtype(key: Any) -> Any:
    return key and key.dtype


def _mxfp4(method: Any) -> Kind:
    size = method.moe.intermediate_size_per_partition_unpadded
    # Only gpt-oss's loader gives each rank whole groups.
    cut = size % 32 and method.moe.activation.value != "swigluoai"
    return Kind(
        schemes.MXFP4,
        activations=_dtype(getattr(method, "activation_key", None)),
        declined=f"a rank's intermediate size of {size} cuts a group of 32" if cut else None,
    )


def _packed_mxfp4(method: Any) -> Kind:
    return replace(_mxfp4(method), names=_PACKED_NAMES)


def _mxfp8(method: Any) -> Kind:
    return Kind(schemes.MXFP8, activations=torch.float8_e4m3fn)


def _nvfp4(scheme: Scheme, names: dict[str, str], overall: str) -> Callable[[Any], Kind]:
    names = names | {"global_scales": overall}
    return lambda method: Kind(scheme, names, activations=None if method.use_a16 else "nvfp4")


def _integers(
    bits: int, group: int, names: dict[str, str], zeros: str | None = None, gptq: bool = False
) -> Kind:
    scheme = schemes.integer_scheme(bits, gptq)
    return Kind(
        scheme or schemes.COMPRESSED_INT4,  # A declined kind is never converted.
        names | ({"zeros": zeros} if zeros else {}),
        (1, max(group, 0)),
        declined=None if scheme else f"the kernels do not take {bits}-bit integers",
    )


def _compressed_integers(method: Any) -> Kind:
    weights = method.weight_quant
    zeros = None if weights.symmetric else "weight_zero_point"
    kind = _integers(weights.num_bits, method.group_size, _PACKED_NAMES, zeros)
    return replace(kind, activations=method.input_quant and torch.float8_e4m3fn)


def _gptq(method: Any) -> Kind:
    config = method.quant_config
    kind = _integers(config.weight_bits, config.group_size, _GPTQ_NAMES, gptq=True)
    if config.desc_act or not config.is_sym:
        return replace(kind, declined="the kernels take GPTQ only if symmetric, without desc_act")
    return kind


def _awq(method: Any) -> Kind:
    config = method.quant_config
    declined = None if config.zero_point else "the kernels take AWQ only with zero points"
    names = _GPTQ_NAMES | {"zeros": "qzeros"}
    return Kind(schemes.AWQ, names, (1, config.group_size), declined=declined)


def _repacked_integers(method: Any) -> Kind:
    """AWQ or GPTQ where Marlin's tiles do not fit. Its loader gives compressed-tensors' layout."""
    config = method.quant_config
    zeros = "qzeros" if config.has_zp else None
    return _integers(config.weight_bits, config.group_size, _GPTQ_NAMES, zeros)


def _online(format: str, activations: Any, **options: Any) -> Kind:
    names = _PLAIN_NAMES | ({"global_scales": "weight_scale_2"} if format == "nvfp4" else {})
    return Kind(schemes.own_scheme(format), names, activations=activations, online=options)


_ROWS: dict[str, Callable[[Any], Kind]] = {
    "UnquantizedFusedMoEMethod": _unquantized,
    "GptOssMxfp4MoEMethod": _mxfp4,
    "Mxfp4MoEMethod": _mxfp4,
    "PackedMxfp4MoEMethod": _packed_mxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _packed_mxfp4,  # In 0.36 it is the former's subclass.
    "ModelOptMxFp8FusedMoE": _mxfp8,
    "CompressedTensorsW8A8Mxfp8MoEMethod": _mxfp8,
    "ModelOptNvFp4FusedMoE": _nvfp4(schemes.MODELOPT_NVFP4, _PLAIN_NAMES, "weight_scale_2"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": _nvfp4(
        schemes.COMPRESSED_NVFP4, _PACKED_NAMES, "weight_global_scale"
    ),
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
    "CompressedTensorsW4A8Fp8MoEMethod": _compressed_integers,
    "ModelOptInt8PbWoMoEMethod": lambda it: _integers(8, it.weight_format.group_size, _PLAIN_NAMES),
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "MoeWNA16Method": _repacked_integers,
    "Mxfp4OnlineMoEMethod": lambda it: _online("mxfp4", _dtype(it.activation_quant_key)),
    "Mxfp8OnlineMoEMethod": lambda it: _online("mxfp8", torch.float8_e4m3fn),
    "Nvfp4OnlineMoEMethod": lambda it: _online("nvfp4", "nvfp4"),
    "Int4PerGroup32OnlineMoEMethod": lambda it: _online("int4", None, group_size=32),
    "Int8OnlineMoEMethod": lambda it: _online("int8", torch.int8),
}
