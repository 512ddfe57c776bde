"""A matrix's quantisation settings as a decoder of its tensors, or a refusal that names them."""

import os
import reprlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from moe.hf.checkpoint import decoders
from moe.hf.checkpoint.decoders import Decoder
from moe.hf.checkpoint.rules import ROUTED, Rules, read_quantization
from moe.hf.checkpoint.settings import Settings, expect, refuse, section, sections
from moe.hf.config.fields import Fields
from moe.hf.source import Source, load_config

_MODELOPT_FP8 = {
    "FP8": "fp8_tensor",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8_channel",
    "FP8_PB_WO": "fp8",
}
_USUAL_EXPERTS = (
    "mlp.experts.0.down_proj",
    "mixer.experts.0.down_proj",
    "block_sparse_moe.experts.0.w2",
)
_COMPRESSED_FORMATS = (
    *("float-quantized", "naive-quantized", "int-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_BOOLS = (True, False)
_MX_BLOCKS = ([1, 32], (1, 32))


def choose_decoder(rules: Rules, module: str, packed: bool = True) -> Decoder | None:
    """The decoder for the matrix named `module`; None if it is left unquantised.

    `packed` says that its tensors are quantised, which outweighs any list of exceptions.
    """
    settings = rules.of(module, packed)
    if not packed and (settings is None or rules.leaves_out(module)):
        return None
    if settings is None:
        refuse(f"{rules.method} with no rule for the quantised {module}")
    return make_decoder(settings)


def make_decoder(settings: Settings) -> Decoder:
    """The decoder for a matrix whose own settings these are."""
    check_method(settings["quant_method"])
    return _METHODS[settings["quant_method"]](settings)


def check_method(method: Any) -> None:
    if not isinstance(method, str) or method not in _METHODS:
        refuse(f"quant_method={reprlib.repr(method)}")


def read_expert_settings(source: Any) -> Settings | None:
    """The quantisation settings of a model's routed experts; None if they are unquantised.

    No weights are opened, so the rules are asked about the usual names in a middle layer.
    """
    config = load_config(source)
    files = Source.of(source) if isinstance(source, str | os.PathLike) else None
    if not (settings := read_quantization(config, files)):
        return None
    rules, layer = Rules(settings), (Fields(config, None).schedule.count or 0) // 2
    modules = [name for name in rules.named_modules() if ROUTED.search(name)][:1]
    modules = modules or [f"model.layers.{layer}.{name}" for name in _USUAL_EXPERTS]
    if any(map(rules.leaves_out, modules)):
        return None
    return next(filter(None, (rules.of(module, packed=False) for module in modules)), None)


def fp8_format(config: Settings) -> str:
    """Which fp8 format a model's config describes; "fp8_tensor" if it describes no other.

    Nothing is refused here: a server may run a checkpoint that `choose_decoder` does not take.
    """
    settings = read_quantization(config)
    return _fp8_format(settings, sections(settings, "config_groups").values())


def _fp8_format(settings: Settings, groups: Iterable[Settings] = ()) -> str:
    """`groups` are those of compressed-tensors' `config_groups` that count."""
    method = settings.get("quant_method")
    if method == "fbgemm_fp8":
        return "fp8_channel"
    if method == "modelopt":
        return _MODELOPT_FP8.get(settings["quant_algo"], "fp8_tensor")
    strategies = [section(group, "weights").get("strategy") for group in groups]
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


def _fp8(settings: Settings) -> Decoder:
    expect("fp8", settings, fmt=("e4m3", "float8_e4m3fn", "e4m3fn"), expert_dtype=("fp8", "fp4"))
    expect("fp8", settings, activation_scheme=("dynamic", "static"))
    if str(settings.get("expert_dtype")).lower() == "fp4":
        return decoders.Mxfp4()
    if settings.get("scale_fmt") == "ue8m0" and settings.get("weight_block_size") in _MX_BLOCKS:
        return decoders.Mxfp8()
    static = str(settings.get("activation_scheme")).lower() == "static"
    return _fp8_decoder(_fp8_format(settings), static, settings.get("weight_block_size"))


def _mxfp8(settings: Settings) -> Decoder:
    block = settings.get("weight_block_size") or _MX_BLOCKS[0]
    return _fp8({**settings, "scale_fmt": "ue8m0", "weight_block_size": block})


def _modelopt(settings: Settings) -> Decoder:
    algorithm = settings["quant_algo"]
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        expect(f"ModelOpt {algorithm}", settings, group_size=(16,))
        return decoders.Nvfp4(divides=False)
    if algorithm == "MXFP8":
        return decoders.Mxfp8()
    if algorithm not in _MODELOPT_FP8:
        refuse(f"ModelOpt with quant_algo={reprlib.repr(algorithm)}")
    if algorithm == "FP8_PB_WO":
        _warn_dynamic("keeps its activations unquantised")
    return _fp8_decoder(_fp8_format(settings), algorithm == "FP8", (128, 128))


def _awq(settings: Settings) -> Decoder:
    expect("awq", settings, bits=(4,), w_bit=(4,), version=("gemm",), format=("gemm",))
    return decoders.Awq(_group("awq", settings.get("group_size", settings.get("q_group_size"))))


def _gptq(settings: Settings) -> Decoder:
    layouts = ("gptq", "gptq_v2")
    expect("gptq", settings, bits=(4,), checkpoint_format=layouts, format=layouts)
    expect("gptq", settings, is_marlin_format=(False,), pack_dtype=("int32",))
    expect("gptq", settings, desc_act=_BOOLS, static_groups=_BOOLS, rotation=(), adapter=())
    group = _group("gptq", settings.get("group_size"))
    if settings.get("desc_act") and group and not settings.get("static_groups"):
        refuse("gptq with activation reordering (desc_act=true)")
    layout = settings.get("checkpoint_format") or settings.get("format")
    return decoders.Gptq(group, first_layout=str(layout).lower() != "gptq_v2")


def _compressed(settings: Settings) -> Decoder:
    name = "compressed-tensors"
    weights, inputs = section(settings, "weights"), section(settings, "input_activations")
    expect(name, settings, format=_COMPRESSED_FORMATS)
    expect(f"{name} sparsity", section(settings, "sparsity_config"), format=("dense",))
    expect(name, weights, actorder=(False, "weight", "static"), symmetric=_BOOLS)
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits')}"
    if kind in ("float4", "float8"):
        expect(f"{name} {kind}", weights, symmetric=(True,))
        if kind == "float4" or weights.get("strategy") == "group":
            return _compressed_microscaled(kind, weights)
        return _compressed_fp8(_fp8_format(settings, [settings]), weights, inputs)
    if kind not in ("int4", "int8"):
        refuse(f"{name} with {reprlib.repr(kind)} weights (num_bits)")
    if inputs:
        refuse(f"{name} with {kind} weights and quantised input_activations")
    expect(f"{name} {kind}", weights, strategy=("group", "channel"))
    size = _group(name, -1 if weights.get("strategy") == "channel" else weights.get("group_size"))
    if kind == "int4":
        return decoders.PackedInt4(size, weights.get("symmetric") in (True, None))
    expect(f"{name} int8", weights, symmetric=(True,))
    return decoders.Int8(size)


def _compressed_microscaled(kind: str, weights: Settings) -> Decoder:
    name = f"compressed-tensors {kind}"
    if kind == "float4" and weights.get("strategy") == "tensor_group":
        expect(name, weights, group_size=(16,))
        return decoders.Nvfp4(divides=True)
    expect(name, weights, strategy=("group",), group_size=(32,))
    return decoders.Mxfp4() if kind == "float4" else decoders.Mxfp8()


def _compressed_fp8(format: str, weights: Settings, inputs: Settings) -> Decoder:
    name = "compressed-tensors fp8"
    expect(name, weights, strategy=("tensor", "channel", "block"))
    expect(f"{name} activations", inputs, type=("float",), num_bits=(8,), symmetric=(True,))
    expect(f"{name} activations", inputs, dynamic=_BOOLS)
    if not inputs:
        _warn_dynamic("keeps its activations unquantised")
    static = bool(inputs and not inputs.get("dynamic"))
    return _fp8_decoder(format, static, weights.get("block_structure"))


def _fp8_blocks(block: Any) -> Decoder:
    sides = block if isinstance(block, list | tuple) else ()
    if len(sides) != 2 or not all(_is_power_of_two(side) and side <= 128 for side in sides):
        shown = reprlib.repr(block)
        refuse(f"fp8 with weight_block_size={shown} (each side must be 1, 2, 4, ... 128)")
    return decoders.Fp8Blocks(*sides)


def _group(scheme: str, size: Any) -> int:
    """Weights under one scale; 0 stands for a whole row."""
    if size != -1 and not (_is_power_of_two(size) and size < 2**31):
        refuse(f"{scheme} with group_size={reprlib.repr(size)} (it must be a power of two, or -1)")
    return max(size, 0)


def _is_power_of_two(size: Any) -> bool:
    return type(size) is int and size > 0 and size & (size - 1) == 0


def _warn_dynamic(difference: str) -> None:
    warnings.warn(
        f"this fp8 checkpoint {difference}, but the layer scales activations to fp8 on each call",
        stacklevel=2,
    )


_METHODS: dict[str, Callable[[Settings], Decoder]] = {
    "fp8": _fp8,
    "mxfp8": _mxfp8,
    "fbgemm_fp8": lambda settings: decoders.Fp8Channel(),
    "modelopt": _modelopt,
    "compressed-tensors": _compressed,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda settings: decoders.Mxfp4(),
}
