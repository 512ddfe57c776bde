"""The first step back: the output's gradient through the down weights and the activation.

A gate's gradient is <hidden, grad_out . down>, so the experts' outputs need not be kept.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.activations import Activation
from moe.formats.base import Projection
from moe.formats.operands import Block, Matrix, Rows
from moe.kernels.grouped import Call, grouped_matmul, store_block
from moe.kernels.launch import cdiv
from moe.kernels.operands import prepare
from moe.tiles.tile import Tile


class HiddenGradients(NamedTuple):
    saved: Tensor  # [T*k, 2I]: the pre-activation's gradient, in the order of gate_up's rows
    weighted: Tensor  # [T*k, I]: the hidden activations times their gates
    gates: Tensor  # [T*k, column blocks], by pair: the gates' gradient, still to be summed


class _Differentiate(NamedTuple):
    write: Any
    saved: Any
    gates: Any
    order: Any
    out: Any  # HiddenGradients
    # Constants.
    value: Any
    slopes: Any
    gated: Any
    interleaved: Any


@triton.jit
def _write(
    epilogue: _Differentiate, acc: tl.tensor, w: Matrix, block: Block, TILE: tl.constexpr
) -> None:
    out, width = epilogue.out, w.columns
    stride = 2 * width if epilogue.gated else width
    columns = block.column + tl.arange(0, TILE.block_n)
    mask = block.present[:, None] & (columns < width)[None, :]
    saved = epilogue.saved + block.rows[:, None].to(tl.int64) * stride + columns[None, :]
    gate = tl.load(saved, mask, 0.0).to(tl.float32)
    if epilogue.gated:
        up = tl.load(saved + width, mask, 0.0).to(tl.float32)
    else:
        up = gate
    pairs = tl.load(epilogue.order + block.rows, block.present, 0)
    weight = tl.load(epilogue.gates + pairs, block.present, 0.0).to(tl.float32)[:, None]

    hidden = epilogue.value(gate, up)
    partial = out.gates + pairs.to(tl.int64) * tl.cdiv(width, TILE.block_n)
    tl.store(partial + block.column // TILE.block_n, tl.sum(acc * hidden, 1), block.present)
    store_block(out.weighted, hidden * weight, block, columns, width, width)

    by_gate, by_up = epilogue.slopes(gate, up)
    acc *= weight
    if epilogue.interleaved:
        both = tl.interleave(acc * by_gate, acc * by_up)
        columns = 2 * block.column + tl.arange(0, 2 * TILE.block_n)
        store_block(out.saved, both, block, columns, stride, stride)
    else:
        store_block(out.saved, acc * by_gate, block, columns, width, stride)
        if epilogue.gated:
            store_block(out.saved + width, acc * by_up, block, columns, width, stride)


def hidden_gradients(
    grad_out: Tensor,
    down: Projection,
    saved: Tensor,
    gates: Tensor,
    activation: Activation,
    interleaved: bool,
    call: Call,
    tile: Tile,
) -> HiddenGradients:
    a, w = prepare(Rows(grad_out), down.transposed(), 1, tile, call.gpu)
    count, width = len(saved), call.shape.intermediate_size
    out = HiddenGradients(
        torch.empty_like(saved),
        saved.new_empty(count, width),
        saved.new_zeros(count, cdiv(width, tile.block_n), dtype=torch.float32),
    )
    flags = tl.constexpr(activation.gated), tl.constexpr(interleaved)
    inputs = saved, gates, call.plan.order
    epilogue = _Differentiate(_write, *inputs, out, activation.value, activation.slopes, *flags)
    grouped_matmul(a, w, epilogue, call, tile, gathers=True)
    return out
