"""Pick each token's experts from its logits, and weigh them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.inputs import Rule
from moe.kernels.overlap import await_inputs
from moe.runtime.launch import launch, power_of_two
from moe.tiles.gpu import Gpu

_BARRED = tl.constexpr(-(2**31) + 1)  # a key below that of -inf
_EXPERTS_PER_WARP = 512


@triton.jit
def _keys(values: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    """Integers in the order of `values`, NaN counting as infinity: one instruction reduces them."""
    bits = tl.where(values != values, float("inf"), values).to(tl.int32, bitcast=True)
    return tl.where(allowed, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _BARRED)


@triton.jit
def _places(keys: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Each of the COUNT largest keys' place, the lower index first in a tie; -1 for the others."""
    lanes = tl.arange(0, keys.shape[0])
    places = tl.full(keys.shape, -1, tl.int32)
    for place in range(COUNT):
        winner = lanes == tl.min(tl.where(keys == tl.max(keys, 0), lanes, keys.shape[0]), 0)
        places = tl.where(winner, place, places)
        keys = tl.where(winner, _BARRED, keys)
    return places


@triton.jit
def _in_best_groups(
    merits: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, TWO_BEST: tl.constexpr
) -> tl.tensor:
    """Which of `merits` [groups, members], padded with -inf, lie in the best groups."""
    merits = tl.where(merits != merits, float("inf"), merits)
    totals = tl.max(merits, 1)
    if TWO_BEST:
        members = tl.arange(0, merits.shape[1])[None, :]
        best = tl.min(tl.where(merits == totals[:, None], members, merits.shape[1]), 1)
        totals += tl.max(tl.where(members == best[:, None], float("-inf"), merits), 1)
    places = _places(_keys(totals, tl.arange(0, merits.shape[0]) < GROUPS), TOP_GROUPS)
    return tl.broadcast_to(places[:, None], merits.shape) >= 0


@triton.jit
def _route_kernel(
    logits,
    bias,
    ids,
    weights,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, PADDED_GROUPS * PADDED_MEMBERS)
    group, member = lanes // PADDED_MEMBERS, lanes % PADDED_MEMBERS
    experts, allowed = group * MEMBERS + member, (group < GROUPS) & (member < MEMBERS)
    merits = tl.load(logits + token * (GROUPS * MEMBERS) + experts, allowed, float("-inf"))
    merits = merits.to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(merits - tl.max(merits, 0))
        scores /= tl.sum(scores, 0)
    else:
        scores = tl.sigmoid(merits)
    if bias is not None:  # Otherwise the logits choose: their scores can round to a tie.
        merits = scores + tl.load(bias + experts, allowed, 0.0).to(tl.float32)
    if TOP_GROUPS < GROUPS:
        grouped = tl.where(allowed, merits, float("-inf")).reshape(PADDED_GROUPS, PADDED_MEMBERS)
        kept = _in_best_groups(grouped, GROUPS, TOP_GROUPS, bias is not None and MEMBERS > 1)
        allowed &= kept.reshape(PADDED_GROUPS * PADDED_MEMBERS)
    places = _places(_keys(merits, allowed), TOP_K)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(places >= 0, scores, 0.0), 0) + 1e-20
    tl.store(ids + token * TOP_K + places, experts, places >= 0)
    tl.store(weights + token * TOP_K + places, scores * SCALE, places >= 0)


def empty_routing(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def route(logits: Tensor, bias: Tensor | None, rule: Rule, gpu: Gpu) -> tuple[Tensor, Tensor]:
    """Contiguous [T, E] -> ids and weights [T, k], best first, for T > 0."""
    tokens, experts = logits.shape
    ids, weights = empty_routing(logits, rule.top_k)
    members = experts // rule.num_groups
    padded = power_of_two(rule.num_groups), power_of_two(members)
    scoring = rule.top_k, rule.scoring == "softmax", rule.renormalize, rule.scale
    args = (logits, bias, ids, weights, *scoring, rule.num_groups, rule.top_groups, members)
    # Within one warp, no reduction needs shared memory or a barrier.
    warps = min(max(padded[0] * padded[1] // _EXPERTS_PER_WARP, 1), 8)
    launch(_route_kernel, (tokens,), gpu, *args, *padded, num_warps=warps)
    return ids, weights
