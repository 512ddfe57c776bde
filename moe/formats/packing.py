"""What quantisers share: cutting a weight into blocks, and two 4-bit codes a byte."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.formats.base import Extent, block_size

LARGEST_GROUP = 4096


def extremes(weight: Tensor, block: Extent) -> tuple[Tensor, Tensor]:
    """The least and the greatest of zero and each block of `weight` [rows, depth]."""
    rows, depth = weight.shape
    height, width = block[0] or rows, block[1] or depth
    padded = F.pad(weight, (0, -depth % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return blocks.amin((1, 3)).clamp_max(0), blocks.amax((1, 3)).clamp_min(0)


def magnitudes(weight: Tensor, block: Extent) -> Tensor:
    """The greatest magnitude in each block."""
    return extremes(weight.abs(), block)[1]


def group_block(group_size: int) -> Extent:
    """The block for a quantiser's `group_size` option."""
    if type(group_size) is not int or group_size not in (0, *(2**n for n in range(1, 13))):
        raise ValueError(
            f"group_size={group_size!r}: use a power of two from 2 to {LARGEST_GROUP}, or 0 for "
            "one scale a row"
        )
    return 1, group_size


def row_groups(rows: int, depth: int, row_blocks: int, column_blocks: int) -> Extent | None:
    """`Scaling.block` for one scale a row, or one for each group of a row."""
    if row_blocks != rows:
        return None
    if column_blocks == 1:
        return 1, 0
    group = block_size(depth, column_blocks, LARGEST_GROUP)
    return (1, group) if group else None


def one_a_row(rows: int, depth: int, row_blocks: int, column_blocks: int) -> Extent | None:
    """`Scaling.block` for one scale a row."""
    return (1, 0) if (row_blocks, column_blocks) == (rows, 1) else None


def groups_up_to(largest: int, least: int) -> Callable[[int, int, int, int], Extent | None]:
    """`Scaling.block` for groups of `largest` in a row, which a shard may have refined."""

    def block(rows: int, depth: int, row_blocks: int, column_blocks: int) -> Extent | None:
        group = block_size(depth, column_blocks, largest)
        return (1, group) if row_blocks == rows and group >= least else None

    return block


def pack_nibbles(codes: Tensor) -> Tensor:
    """Codes 0..15 [..., depth] -> uint8 [..., depth / 2], the low nibble first."""
    if codes.shape[-1] % 2:
        raise ValueError(
            f"a depth of {codes.shape[-1]} is odd, and 4-bit weights come two a byte: pad it, or "
            "use an 8-bit format"
        )
    codes = codes.to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack_nibbles(values: Tensor) -> Tensor:
    return torch.stack((values & 15, values >> 4), -1).flatten(-2)
