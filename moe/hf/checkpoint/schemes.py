"""A `quantization_config` as a decoder of one matrix's tensors, or a refusal that names it."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from moe.hf.checkpoint import decoders
from moe.hf.checkpoint.decoders import Decoder
from moe.hf.config.fields import text_fields

_Settings = Mapping[str, Any]
_MODELOPT_FORMATS = {"FP8": "fp8_tensor", "FP8_PER_CHANNEL_PER_TOKEN": "fp8_channel"}


def read_quantization(config: _Settings) -> _Settings | None:
    """The quantisation settings in a model's config, if it has any."""
    fields = text_fields(config)
    settings = fields.get("quantization_config") or fields.get("compression_config")
    if settings and "expert_dtype" in fields:
        return {**settings, "expert_dtype": fields["expert_dtype"]}
    return settings or None


def fp8_format(config: _Settings) -> str:
    """Which fp8 format a model's config describes; "fp8_tensor" if it describes no other.

    Nothing is refused here: a server may run a checkpoint that `choose_decoder` does not take.
    """
    settings = read_quantization(config) or {}
    return _fp8_format(settings, (settings.get("config_groups") or {}).values())


def choose_decoder(settings: _Settings, module: str) -> Decoder:
    """The decoder for the matrix named `module`."""
    method = _method(settings)
    if method.lower() not in _METHODS:
        _refuse(f"quant_method={method!r}")
    return _METHODS[method.lower()](settings, module)


def _method(settings: _Settings) -> str:
    return str(settings.get("quant_method", "modelopt" if "quant_algo" in settings else None))


def _modelopt_algorithm(settings: _Settings) -> str:
    return str(settings.get("quantization", settings).get("quant_algo")).upper()


def _fp8_format(settings: _Settings, groups: Iterable[_Settings]) -> str:
    """`groups` are those of compressed-tensors' `config_groups` that count."""
    method = _method(settings).lower()
    if method == "fbgemm_fp8":
        return "fp8_channel"
    if method == "modelopt":
        return _MODELOPT_FORMATS.get(_modelopt_algorithm(settings), "fp8_tensor")
    strategies = {(group.get("weights") or {}).get("strategy") for group in groups}
    if "block" in strategies or (not strategies and settings.get("weight_block_size") is not None):
        return "fp8"
    return "fp8_channel" if "channel" in strategies else "fp8_tensor"


def _fp8_decoder(format: str, static: bool, block: Any = None) -> Decoder:
    if format == "fp8_tensor":
        return decoders.Fp8Tensor(static)
    decoder = _fp8_blocks(block) if format == "fp8" else decoders.Fp8Channel()
    if static:
        _warn_dynamic("has static activation scales")
    return decoder


def _fp8(settings: _Settings, module: str) -> Decoder:
    _expect("fp8", settings, fmt=("e4m3",), activation_scheme=("dynamic", "static"))
    _expect("fp8", settings, expert_dtype=("fp8",))
    static = settings.get("activation_scheme") == "static"
    return _fp8_decoder(_fp8_format(settings, ()), static, settings.get("weight_block_size"))


def _fbgemm(settings: _Settings, module: str) -> Decoder:
    return _fp8_decoder(_fp8_format(settings, ()), static=False)


def _modelopt(settings: _Settings, module: str) -> Decoder:
    if (algorithm := _modelopt_algorithm(settings)) not in _MODELOPT_FORMATS:
        _refuse(f"ModelOpt with quant_algo={algorithm!r}")
    return _fp8_decoder(_fp8_format(settings, ()), static=algorithm == "FP8")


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
        return _compressed_fp8(_fp8_format(settings, [group]), weights, inputs)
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


def _compressed_fp8(format: str, weights: _Settings, inputs: _Settings | None) -> Decoder:
    name = "compressed-tensors fp8"
    _expect(name, weights, symmetric=(True,), strategy=("tensor", "channel", "block"))
    _expect(f"{name} activations", inputs or {}, type=("float",), num_bits=(8,), symmetric=(True,))
    if not inputs:
        _warn_dynamic("keeps its activations unquantised")
    static = bool(inputs and not inputs.get("dynamic"))
    return _fp8_decoder(format, static, weights.get("block_structure"))


def _fp8_blocks(block: Any) -> Decoder:
    sides = block if isinstance(block, list | tuple) else ()
    if len(sides) != 2 or not all(_is_power_of_two(side) and side <= 128 for side in sides):
        _refuse(f"fp8 with weight_block_size={block!r} (each side must be 1, 2, 4, ... 128)")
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
    "fbgemm_fp8": _fbgemm,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda settings, module: decoders.Mxfp4(),
}
