"""Our back ends for the servers: which of them runs a format, and the shape that it is given."""

from contextlib import suppress
from dataclasses import replace

from moe.formats.registry import FORMATS
from moe.integrations.serving import NAMES, PLAIN
from moe.integrations.serving.backends import served_format, source_of
from moe.integrations.serving.layout import padded_intermediate
from moe.integrations.serving.schemes import SCHEMES
from moe.tables.server_names import Server
from moe.tiles.shape import Shape
from tuner.workload.batches import shard_blocks


def backend_for(format: str) -> str | None:
    """The back end that runs experts in this format, if a checkpoint's scheme leads to it."""
    backend, stored = source_of(format)
    return backend if any(scheme.format == stored for scheme in SCHEMES) else None


def as_served(server: Server, shape: Shape) -> Shape:
    """The shard as our back end gets it. The server refines cut fp8 blocks, and pads others."""
    stored = source_of(shape.format)[1]
    usual = FORMATS[stored].block or (0, 0)
    if stored == "fp8" and (shape.down_block[0], shape.up_block[1]) == usual:
        return replace(server.served(replace(shape, format=stored)), format=shape.format)
    shape = replace(shape, intermediate_size=padded_intermediate(stored, shape.intermediate_size))
    return replace(shape, up_block=usual, down_block=usual) if stored.startswith("mx") else shape


def served_shapes(shape: Shape) -> dict[str, Shape]:
    """What `moe` runs for these experts, and what each back end that changes them runs."""
    found = {PLAIN: shape}
    for backend in NAMES:
        if (format := served_format(backend, shape.format)) != shape.format:
            with suppress(ValueError):  # The back end leaves sizes that do not suit the format.
                found[backend] = _repacked(shape, format)
    return found


def _repacked(shape: Shape, format: str) -> Shape:
    up, down = shard_blocks(shape.hidden_size, shape.intermediate_size, shape.gated, format, 1)
    if FORMATS[shape.format].quantize is not None:  # Packing keeps the checkpoint's scales.
        up, down = shape.up_block, shape.down_block
    return replace(shape, format=format, up_block=up, down_block=down)
