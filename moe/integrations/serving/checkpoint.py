"""What the back ends will make of a model, from its config alone."""

import warnings
from dataclasses import dataclass
from typing import Any

from moe.formats.base import Extent
from moe.formats.registry import FORMATS
from moe.hf.checkpoint import decoders
from moe.hf.checkpoint.schemes import make_decoder, read_expert_settings
from moe.hf.checkpoint.settings import Settings, section
from moe.hf.config.fields import text_fields
from moe.hf.source import load_config
from moe.integrations.serving import schemes
from moe.integrations.serving.schemes import Scheme

_BY_DECODER: dict[type, Scheme] = {
    decoders.Fp8Blocks: schemes.FP8_BLOCK,
    decoders.Fp8Channel: schemes.FP8_CHANNEL,
    decoders.Fp8Tensor: schemes.FP8_TENSOR,
    decoders.Mxfp4: schemes.MXFP4,
    decoders.Mxfp8: schemes.MXFP8,
    decoders.Nvfp4: schemes.MODELOPT_NVFP4,
    decoders.PackedInt4: schemes.COMPRESSED_INT4,
    decoders.Int8: schemes.COMPRESSED_INT8,
    decoders.Gptq: schemes.GPTQ_INT4,
    decoders.Awq: schemes.AWQ,
}


@dataclass(frozen=True)
class StoredExperts:
    """How a checkpoint stores its routed experts."""

    scheme: Scheme | None  # None if we have no format for them
    block: Extent = (0, 0)  # (rows, K) under one scale, as `Shape.up_block` has it
    zero_points: bool = False
    fp8_activations: bool = False  # whether it asks for them beside 4-bit weights
    declined: str | None = None  # why the back ends leave them to the server


def read_experts(source: Any) -> StoredExperts:
    """`source` is a folder, a model's name or a config. No weights are opened."""
    fields = text_fields(load_config(source))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about loading into `MoELayer`.
            if (settings := read_expert_settings(source)) is not None:
                return _quantized(settings)
    except ValueError as error:
        return StoredExperts(None, declined=str(error).partition(": use a checkpoint")[0])
    half = "float16" in (fields.get("dtype"), fields.get("torch_dtype"))
    return StoredExperts(schemes.FP16 if half else schemes.BF16)


def _quantized(settings: Settings) -> StoredExperts:
    inputs = section(settings, "input_activations")
    fp8_inputs = (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
    fp8_activations = fp8_inputs and section(settings, "weights").get("num_bits") == 4
    eight_bit_gptq = settings["quant_method"] == "gptq" and settings.get("bits") == 8
    # The back ends take these two, which `MoELayer`'s loader does not.
    if fp8_activations:
        settings = {**settings, "input_activations": None}
    if eight_bit_gptq:
        settings = {**settings, "bits": 4}
    decoder = make_decoder(settings)
    scheme = schemes.GPTQ_INT8 if eight_bit_gptq else _BY_DECODER[type(decoder)]
    block, zero_points = FORMATS[scheme.format].block or (0, 0), False
    if isinstance(decoder, decoders.Fp8Blocks):
        block = decoder.rows, decoder.depth
    elif isinstance(decoder, decoders.Nvfp4) and decoder.divides:
        scheme = schemes.COMPRESSED_NVFP4
    elif isinstance(decoder, decoders.Mxfp4):
        fp8_activations |= settings["quant_method"] == "fp8"  # as DeepSeek-V4 does
    elif isinstance(decoder, decoders.PackedInt4 | decoders.Int8 | decoders.Gptq | decoders.Awq):
        block = 1, decoder.group
        symmetric = getattr(decoder, "symmetric", settings.get("sym", True))
        zero_points = scheme is schemes.AWQ or not symmetric
    declined = scheme.refusal(block, zero_points)
    if isinstance(decoder, decoders.Gptq) and zero_points:
        declined = "the servers load only symmetric GPTQ experts"
    elif scheme is schemes.COMPRESSED_INT8 and settings.get("format") != "pack-quantized":
        declined = "the servers load weight-only int8 experts only as pack-quantized"
    return StoredExperts(scheme, block, zero_points, fp8_activations, declined)
