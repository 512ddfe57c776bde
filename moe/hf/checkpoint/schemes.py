"""A `quantization_config` as a decoder of one matrix's tensors, or a refusal that names it."""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from moe.hf.checkpoint import decoders
from moe.hf.checkpoint.decoders import Decoder

_Settings = Mapping[str, Any]


def choose_decoder(settings: _Settings, module: str) -> Decoder:
    """The decoder for the matrix named `module`."""
    method = str(settings.get("quant_method", "modelopt" if "quant_algo" in settings else None))
    if method.lower() not in _METHODS:
        _refuse(f"quant_method={method!r}")
    return _METHODS[method.lower()](settings, module)


def _fp8(settings: _Settings, module: str) -> Decoder:
    _expect("fp8", settings, fmt=("e4m3",), activation_scheme=("dynamic", "static"))
    _expect("fp8", settings, expert_dtype=("fp8",))
    static = settings.get("activation_scheme") == "static"
    block = settings.get("weight_block_size")
    return decoders.Fp8Tensor(static) if block is None else _fp8_blocks(block, static)


def _modelopt(settings: _Settings, module: str) -> Decoder:
    algorithm = str(settings.get("quantization", settings).get("quant_algo")).upper()
    if algorithm == "FP8":
        return decoders.Fp8Tensor(static=True)
    if algorithm == "FP8_PER_CHANNEL_PER_TOKEN":
        return decoders.Fp8Channel()
    _refuse(f"ModelOpt with quant_algo={algorithm!r}")


def _awq(settings: _Settings, module: str) -> Decoder:
    _expect("awq", settings, bits=(4,), w_bit=(4,), version=("gemm",), format=("gemm",))
    return decoders.Awq(_group("awq", settings.get("group_size", settings.get("q_group_size"))))


def _gptq(settings: _Settings, module: str) -> Decoder:
    layouts = ("gptq", "gptq_v2")
    _expect("gptq", settings, bits=(4,), checkpoint_format=layouts, format=layouts)
    _expect("gptq", settings, is_marlin_format=(False,), pack_dtype=("int32",))
    group = _group("gptq", settings.get("group_size"))
    if settings.get("desc_act") and group and not settings.get("static_groups"):
        _refuse("gptq with activation reordering (desc_act=true)")
    layout = settings.get("checkpoint_format") or settings.get("format")
    return decoders.Gptq(group, zero_offset=0 if layout == "gptq_v2" else 1)


def _compressed(settings: _Settings, module: str) -> Decoder:
    name, group = "compressed-tensors", _config_group(settings, module)
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    formats = ("float-quantized", "naive-quantized", "int-quantized", "pack-quantized")
    _expect(name, {"format": group.get("format") or settings.get("format")}, format=formats)
    _expect(f"{name} sparsity", settings.get("sparsity_config") or {}, format=("dense",))
    if settings.get("transform_config"):
        _refuse(f"{name} with a transform_config")
    _expect(name, weights, actorder=(False, "weight", "static"))
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits')}"
    if kind == "float8":
        return _compressed_fp8(weights, inputs)
    if kind not in ("int4", "int8"):
        _refuse(f"{name} with {kind} weights (num_bits={weights.get('num_bits')})")
    if inputs:
        _refuse(f"{name} with {kind} weights and quantised input_activations")
    _expect(f"{name} {kind}", weights, strategy=("group", "channel"))
    size = _group(name, -1 if weights.get("strategy") == "channel" else weights.get("group_size"))
    if kind == "int4":
        return decoders.PackedInt4(size, weights.get("symmetric", True))
    _expect(f"{name} int8", weights, symmetric=(True,))
    return decoders.Int8(size)


def _compressed_fp8(weights: _Settings, inputs: _Settings | None) -> Decoder:
    name = "compressed-tensors fp8"
    _expect(name, weights, symmetric=(True,), strategy=("tensor", "channel", "block"))
    _expect(f"{name} activations", inputs or {}, type=("float",), num_bits=(8,), symmetric=(True,))
    if not inputs:
        _warn_dynamic("keeps its activations unquantised")
    static = bool(inputs and not inputs.get("dynamic"))
    if weights.get("strategy") == "block":
        return _fp8_blocks(weights.get("block_structure"), static)
    if weights.get("strategy") != "channel":
        return decoders.Fp8Tensor(static)
    if static:
        _warn_dynamic("has static activation scales")
    return decoders.Fp8Channel()


def _fp8_blocks(block: Any, static: bool) -> Decoder:
    sides = block if isinstance(block, list | tuple) else ()
    if len(sides) != 2 or not all(_is_power_of_two(side) and side <= 128 for side in sides):
        _refuse(f"fp8 with weight_block_size={block!r} (each side must be 1, 2, 4, ... 128)")
    if static:
        _warn_dynamic("has static activation scales")
    return decoders.Fp8Blocks(*sides)


def _config_group(settings: _Settings, module: str) -> _Settings:
    """The group that targets the module by name, else the one for every Linear."""
    groups = list((settings.get("config_groups") or {}).values())

    def names_it(target: str) -> bool:
        return bool(re.match(target[3:], module)) if target.startswith("re:") else target == module

    named = [group for group in groups if any(map(names_it, group.get("targets", ())))]
    found = named or [group for group in groups if "Linear" in group.get("targets", ())] or groups
    if not found or (found is groups and len(groups) > 1):
        _refuse(f"compressed-tensors with none of its config_groups for {module}")
    return found[0]


def _group(scheme: str, size: Any) -> int:
    """Weights under one scale; 0 stands for a whole row."""
    if size != -1 and not _is_power_of_two(size):
        _refuse(f"{scheme} with group_size={size!r} (it must be a power of two, or -1)")
    return max(size, 0)


def _is_power_of_two(size: Any) -> bool:
    return isinstance(size, int) and size > 0 and size & (size - 1) == 0


def _expect(scheme: str, settings: _Settings, **allowed: tuple[Any, ...]) -> None:
    for key, values in allowed.items():
        value = settings.get(key)
        if value is not None and (value.lower() if isinstance(value, str) else value) not in values:
            _refuse(f"{scheme} with {key}={value!r}")


def _warn_dynamic(difference: str) -> None:
    warnings.warn(
        f"this fp8 checkpoint {difference}, but the layer scales activations to fp8 on each call",
        stacklevel=2,
    )


def _refuse(scheme: str) -> NoReturn:
    raise ValueError(
        f"the checkpoint's quantisation, {scheme}, is not supported: use an fp8, int8, int4 or "
        "mxfp4 checkpoint of a supported kind, or load the unquantised one and call "
        "layer.quantize()"
    )


_METHODS: dict[str, Callable[[_Settings, str], Decoder]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda settings, module: decoders.Fp8Channel(),
    "modelopt": _modelopt,
    "compressed-tensors": _compressed,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda settings, module: decoders.Mxfp4(),
}
