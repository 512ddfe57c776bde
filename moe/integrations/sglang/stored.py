"""How each of SGLang's quantisation methods holds a checkpoint's experts as it loads them.

Methods are known by their exact class, since a subclass may lay its weights out otherwise.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from moe.formats.base import Extent
from moe.integrations.serving import schemes
from moe.integrations.serving.schemes import Scheme


class Declined(Exception):
    """The layer is left to SGLang. The message says why."""


@dataclass(frozen=True)
class Stored:
    """The names are those of the layer's parameters, after `w13_` or `w2_`."""

    scheme: Scheme
    values: str = "weight"
    scales: str | None = "weight_scale"
    zeros: str | None = None
    global_scales: str | None = None
    input_scale: str | None = None
    block: Extent = (0, 0)  # One scale covers this many (rows, K).
    transposed: bool = False  # K comes before the rows, unlike in the scheme.
    fp8_activations: bool = False  # The checkpoint asks for them beside 4-bit weights.
    online: str | None = None  # The user asked for plain weights to be quantised to this format.
    options: dict[str, Any] = field(default_factory=dict)  # These go to `create_weights`.


def describe(method: Any, layer: Any) -> Stored:
    """`method` is SGLang's for `layer`, whose weights do not exist yet. It may raise `Declined`."""
    owner = method if layer.scheme is None else layer.scheme
    if (reader := _READERS.get(type(owner).__name__)) is None:
        raise Declined(f"the kernels do not take the weights of {type(owner).__name__}")
    stored = reader(owner, layer)
    if reason := stored.scheme.refusal(stored.block, stored.zeros is not None):
        raise Declined(reason)
    return stored


def _unquantized(method: Any, layer: Any, online: str | None = None) -> Stored:
    if layer.params_dtype not in schemes.UNQUANTIZED:
        raise Declined(f"the kernels do not take {layer.params_dtype} weights")
    return Stored(schemes.UNQUANTIZED[layer.params_dtype], scales=None, online=online)


def _fp8(method: Any, layer: Any) -> Stored:
    config, blocks = method.quant_config, partial(Stored, scales="weight_scale_inv")
    if not config.is_checkpoint_fp8_serialized:
        if method.block_quant:
            raise Declined("it does not quantise weights by block as they load")
        return _unquantized(method, layer, online="fp8_channel")
    if method.is_fp4_expert:  # DeepSeek-V4. By default SGLang would keep these scales in fp32.
        options = {"fp4_scale_dtype": torch.float8_e8m0fnu}
        return blocks(schemes.MXFP4, block=(1, 32), fp8_activations=True, options=options)
    if method.use_mxfp8:
        return blocks(schemes.MXFP8, block=(1, 32))
    if method.block_quant:
        rows, depth = config.weight_block_size
        if layer.allow_fp8_blockwise_tail and layer.intermediate_size_per_partition % rows:
            raise Declined("this model requantises the fp8 blocks that a rank's part cuts")
        return blocks(schemes.FP8_BLOCK, block=(rows, depth))
    return _fp8_tensor(config.activation_scheme == "static")


def _fp8_tensor(static: bool) -> Stored:
    return Stored(schemes.FP8_TENSOR, input_scale="input_scale" if static else None)


def _compressed_fp8(scheme: Any, layer: Any) -> Stored:
    if scheme.block_quant:
        return Stored(schemes.FP8_BLOCK, block=tuple(scheme.weight_block_size))
    if scheme.weight_quant.strategy == "channel":
        return Stored(schemes.FP8_CHANNEL)
    return _fp8_tensor(scheme.static_input_scales)


def _integers(bits: int, group: int | None, reordered: bool, **names: Any) -> Stored:
    if reordered:
        raise Declined("the kernels do not take groups in activation order")
    if (scheme := schemes.integer_scheme(bits)) is None:
        raise Declined(f"the kernels do not take {bits}-bit integers")
    return Stored(scheme, block=(1, max(group or 0, 0)), **names)


def _compressed_integers(scheme: Any, layer: Any) -> Stored:
    reordered = scheme.actorder not in (None, False, "static", "weight")
    zeros = None if scheme.sym else "weight_zero_point"
    names = {"values": "weight_packed", "zeros": zeros, "transposed": True}
    return _integers(scheme.num_bits, scheme.group_size, reordered, **names)


def _compressed_w4a8(scheme: Any, layer: Any) -> Stored:
    reordered = scheme.weight_quant.actorder in ("group", "dynamic")
    return _integers(4, scheme.group_size, reordered, values="weight_packed", fp8_activations=True)


def _gptq(method: Any, layer: Any) -> Stored:
    config = method.quant_config
    names = {"values": "qweight", "scales": "scales", "transposed": True}
    return _integers(config.weight_bits, config.group_size, config.desc_act, **names)


def _wna16(method: Any, layer: Any) -> Stored:
    config = method.quant_config
    reordered = config.full_config.get("desc_act", False)
    names = {"values": "qweight", "scales": "scales", "zeros": "qzeros" if config.has_zp else None}
    return _integers(config.weight_bits, config.group_size, reordered, **names)


def _awq(scheme: Any, layer: Any) -> Stored:
    group = max(scheme.quant_config.group_size, 0)
    return Stored(schemes.AWQ, "qweight", "scales", "qzeros", block=(1, group))


def _serialized(flag: str, stored: Stored) -> Callable[[Any, Any], Stored]:
    def read(method: Any, layer: Any) -> Stored:
        if not getattr(method.quant_config, flag):
            raise Declined(f"it does not quantise weights to {stored.scheme.name} as they load")
        return stored

    return read


_READERS: dict[str, Callable[[Any, Any], Stored]] = {
    "UnquantizedFusedMoEMethod": _unquantized,
    "Fp8MoEMethod": _fp8,
    "W8A8FP8MoEMethod": _serialized("is_checkpoint_fp8_serialized", Stored(schemes.FP8_CHANNEL)),
    "ModelOptFp8MoEMethod": _serialized("is_checkpoint_fp8_serialized", _fp8_tensor(static=True)),
    "ModelOptNvFp4FusedMoEMethod": _serialized(
        "is_checkpoint_nvfp4_serialized",
        Stored(schemes.MODELOPT_NVFP4, global_scales="weight_scale_2", block=(1, 16)),
    ),
    "Mxfp4MoEMethod": lambda *_: Stored(schemes.MXFP4, block=(1, 32)),
    "GPTQMarlinMoEMethod": _gptq,
    "MoeWNA16Method": _wna16,
    "AWQMoEScheme": _awq,
    "CompressedTensorsW8A8Fp8MoE": _compressed_fp8,
    "CompressedTensorsWNA16MoE": _compressed_integers,
    "CompressedTensorsWNA16TritonMoE": _compressed_integers,
    "CompressedTensorsW4AFP8MoE": _compressed_w4a8,
    "CompressedTensorsW4A16Mxfp4MoE": lambda *_: Stored(
        schemes.MXFP4, "weight_packed", block=(1, 32)
    ),
    "CompressedTensorsW4A16Nvfp4MoE": lambda *_: Stored(
        schemes.COMPRESSED_NVFP4,
        "weight_packed",
        global_scales="weight_global_scale",
        block=(1, 16),
    ),
}
