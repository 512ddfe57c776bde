"""Four e4m3 numbers in one int32, as Hopper's fp8 matrix instruction takes its register operand.

The `hopper_swap` kernel unpacks 128 weights of each row at a time, through `Quads.unpack`:

    unpack(words, scales, zeros) -> eight quads [rows, 4 lanes], factors [rows]

A lane's quad r meets activations 16 r + 4 lane to 16 r + 4 lane + 3. A weight is its e4m3 number
times its row's factor. `words` is a tuple of stored int32 words, each [rows, 4 lanes]. `scales` are
fp32 [rows], or the bytes [rows, 4 lanes] of scales that cover 32 weights each. `zeros` are integers
[rows], or None.

A 4-bit format is read `by_lane`: each lane loads 32 neighbouring weights, so that none is loaded or
unpacked twice. Its quad r then holds weights 32 lane + 4 r to 32 lane + 4 r + 3, and the
activations are stored in the matching order.
"""

import triton
import triton.language as tl

SPAN = 128  # The weights of a row that are unpacked together.


@triton.jit
def in_lane_order(activations: tl.tensor) -> tl.tensor:
    """Reorder activations [n, 128] for weights that are read `by_lane`."""
    by_lane = activations.reshape(activations.shape[0], 4, 8, 4)
    return by_lane.permute(0, 2, 1, 3).reshape(activations.shape)


@triton.jit
def stack(quads: tl.tuple) -> tl.tensor:
    """Eight tensors [rows, n] as one, [rows, 8, n]. No value moves between threads."""
    even = tl.join(tl.join(quads[0], quads[4]), tl.join(quads[2], quads[6]))
    odd = tl.join(tl.join(quads[1], quads[5]), tl.join(quads[3], quads[7]))
    return tl.join(even, odd).reshape(even.shape[0], even.shape[1], 8).permute(0, 2, 1)


@triton.jit
def as_bytes(quads: tl.tensor) -> tl.tensor:
    """int32 [rows, n] as int8 [rows, 4 n], on any GPU."""
    even = tl.join(quads.to(tl.int8), (quads >> 16).to(tl.int8))
    odd = tl.join((quads >> 8).to(tl.int8), (quads >> 24).to(tl.int8))
    return tl.join(even, odd).reshape(quads.shape[0], 4 * quads.shape[1])
