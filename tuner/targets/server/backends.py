"""Our back ends for the servers: which of them runs a format, and the shape that it is given."""

import math
from contextlib import suppress
from dataclasses import replace

from moe.formats.registry import FORMATS
from moe.integrations.serving import NAMES, PLAIN
from moe.integrations.serving.backends import served_format, source_of
from moe.integrations.serving.layout import padded_intermediate
from moe.integrations.serving.packing import group_refusal
from moe.integrations.serving.schemes import SCHEMES
from moe.tables.server_names import VLLM, Server
from moe.tiles.shape import Shape
from tuner.workload.batches import shard_blocks


def backend_for(format: str) -> str | None:
    """The back end that runs experts in this format, if a checkpoint's scheme leads to it."""
    backend, stored = source_of(format)
    return backend if any(scheme.format == stored for scheme in SCHEMES) else None


def as_served(server: Server, shape: Shape, method: str | None = None) -> Shape:
    """The shard as our back end gets it, where the split has cut the blocks under its scales.

    `method` is the checkpoint's `quant_method`.
    """
    stored, size = source_of(shape.format)[1], shape.intermediate_size
    usual, group = FORMATS[stored].block or (0, 0), shape.up_block[1]
    if stored == "fp8" and (shape.down_block[0], group) == usual:
        return replace(server.served(replace(shape, format=stored)), format=shape.format)
    if stored == "mxfp4":
        size = padded_intermediate(stored, size)
        return replace(shape, intermediate_size=size, up_block=usual, down_block=usual)
    one_group = server is VLLM or method in ("awq", "gptq")
    if stored.startswith("int") and group and size % group and one_group:
        block = 1, math.gcd(group, size, shape.hidden_size)
        up, down = shard_blocks(shape.hidden_size, size, shape.gated, shape.format, 1, block)
        return replace(shape, up_block=up, down_block=down)
    return shape


def served_shapes(shape: Shape) -> dict[str, Shape]:
    """What `moe` runs for these experts, and what each back end that changes them runs."""
    found = {PLAIN: shape}
    for backend in NAMES:
        format = served_format(backend, shape.format)
        blocks = shape.up_block, shape.down_block
        if format != shape.format and not any(group_refusal(format, k) for _, k in blocks):
            with suppress(ValueError):  # The back end leaves sizes that do not suit the format.
                found[backend] = _repacked(shape, format)
    return found


def _repacked(shape: Shape, format: str) -> Shape:
    up, down = shard_blocks(shape.hidden_size, shape.intermediate_size, shape.gated, format, 1)
    if FORMATS[shape.format].quantize is not None:  # Packing keeps the checkpoint's scales.
        up, down = shape.up_block, shape.down_block
    return replace(shape, format=format, up_block=up, down_block=down)
