"""Pick each token's experts from its logits, and weigh them; and the weights' gradient."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.inputs import Rule
from moe.kernels.logits import Partials, add_partials, partial_logits
from moe.kernels.overlap import admit_next, await_inputs
from moe.runtime.launch import launch, power_of_two
from moe.tiles.gpu import Gpu

_BARRED = tl.constexpr(-(2**31) + 1)  # a key below that of -inf
_EXPERTS_PER_WARP = 512


class _Constants(NamedTuple):
    """A `Rule`, and how its groups lie on the lanes."""

    top_k: Any
    scoring: Any
    renormalize: Any
    scale: Any
    groups: Any
    top_groups: Any
    members: Any  # The experts in a group.
    padded_groups: Any
    padded_members: Any


@triton.jit
def _keys(values: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    """Integers in the order of `values`, NaN counting as infinity: one instruction reduces them."""
    bits = tl.where(values != values, float("inf"), values).to(tl.int32, bitcast=True)
    return tl.where(allowed, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _BARRED)


@triton.jit
def _places(keys: tl.tensor, COUNT: tl.constexpr, SPARE_BITS: tl.constexpr = 0) -> tl.tensor:
    """Each of the COUNT largest keys' place, the lower index first in a tie; -1 for the others.

    If the index fits in the keys' low SPARE_BITS, it breaks ties there, which saves a reduction.
    """
    LANES: tl.constexpr = keys.shape[0]
    lanes = tl.arange(0, LANES)
    places = tl.full(keys.shape, -1, tl.int32)
    if LANES <= 1 << SPARE_BITS:
        keys += LANES - 1 - lanes
    for place in range(COUNT):
        winner = keys == tl.max(keys, 0)
        if LANES > 1 << SPARE_BITS:
            winner = lanes == tl.min(tl.where(winner, lanes, LANES), 0)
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
def _softplus(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for what 1 + small loses. The floor keeps the root's slope finite."""
    small = tl.exp(-tl.abs(x))
    rounded = (1.0 + small) - 1.0
    tail = tl.where(rounded == 0, small, tl.log(1.0 + small) * small / rounded)
    return tl.maximum(tl.maximum(x, 0.0) + tail, 1e-37, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _lanes(rule: _Constants) -> tuple[tl.tensor, ...]:
    """By lane: the expert, whether it exists, and where this program's token has its logit."""
    lanes = tl.arange(0, rule.padded_groups * rule.padded_members)
    group, member = lanes // rule.padded_members, lanes % rule.padded_members
    experts = group * rule.members + member
    offsets = tl.program_id(0).to(tl.int64) * (rule.groups * rule.members) + experts
    return experts, (group < rule.groups) & (member < rule.members), offsets


@triton.jit
def _scores(logits: tl.tensor, allowed: tl.tensor, rule: _Constants) -> tuple[tl.tensor, ...]:
    """The logits in fp32, and their scores."""
    values = tl.where(allowed, logits.to(tl.float32), float("-inf"))
    if rule.scoring == "softmax":
        scores = tl.exp(values - tl.max(values, 0))
        scores /= tl.sum(scores, 0)
    elif rule.scoring == "sigmoid":
        scores = tl.sigmoid(values)
    else:
        scores = tl.sqrt(_softplus(values))
    return values, scores


@triton.jit
def _weights(scores: tl.tensor, picks: tl.tensor, rule: _Constants) -> tl.tensor:
    """`picks` counts how often the token chose each lane."""
    if rule.renormalize:
        scores /= _total(scores, picks)
    return scores * rule.scale


@triton.jit
def _total(scores: tl.tensor, picks: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(picks > 0, scores * picks, 0.0), 0) + 1e-20


@triton.jit
def _by_lane(
    ids, values, experts: tl.tensor, allowed: tl.tensor, rule: _Constants
) -> tuple[tl.tensor, tl.tensor]:
    """How many of the token's slots name each lane, and the sum of those slots' `values`."""
    picks, sums = tl.zeros(experts.shape, tl.float32), tl.zeros(experts.shape, tl.float32)
    for slot in tl.static_range(rule.top_k):
        pair = tl.program_id(0).to(tl.int64) * rule.top_k + slot
        mine = allowed & (experts == tl.load(ids + pair))
        picks += mine.to(tl.float32)
        if values is not None:
            sums += tl.where(mine, tl.load(values + pair).to(tl.float32), 0.0)
    return picks, sums


@triton.jit
def _route_kernel(
    logits, partials: Partials, bias, padding, ids, weights, rule: _Constants, OVERLAP: tl.constexpr
) -> None:
    """It reads the logits, unless there are `partials` to add up: then it writes them."""
    admit_next(OVERLAP)
    await_inputs(OVERLAP)
    if padding is not None:
        padded = tl.load(padding + tl.program_id(0))
    experts, allowed, offsets = _lanes(rule)
    if partials.sums is None:
        values = tl.load(logits + offsets, allowed, 0.0)
    else:
        E: tl.constexpr = rule.groups * rule.members
        values = add_partials(partials, experts, allowed, E, logits.dtype.element_ty)
        tl.store(logits + offsets, values, allowed)
    merits, scores = _scores(values, allowed, rule)
    if bias is not None:  # Otherwise the logits choose: their scores can round to a tie.
        merits = scores + tl.load(bias + experts, allowed, 0.0).to(tl.float32)
    if rule.top_groups < rule.groups:
        grouped = tl.where(allowed, merits, float("-inf"))
        grouped = grouped.reshape(rule.padded_groups, rule.padded_members)
        TWO_BEST: tl.constexpr = bias is not None and rule.members > 1
        kept = _in_best_groups(grouped, rule.groups, rule.top_groups, TWO_BEST)
        allowed &= kept.reshape(allowed.shape)
    SPARE_BITS: tl.constexpr = 23 - values.dtype.fp_mantissa_width if bias is None else 0
    places = _places(_keys(merits, allowed), rule.top_k, SPARE_BITS)
    pairs = tl.program_id(0).to(tl.int64) * rule.top_k + places
    by_lane = _weights(scores, (places >= 0).to(tl.float32), rule)
    if padding is not None:
        experts, by_lane = tl.where(padded, -1, experts), tl.where(padded, 0.0, by_lane)
    tl.store(ids + pairs, experts, places >= 0)
    tl.store(weights + pairs, by_lane, places >= 0)


@triton.jit
def _weigh_kernel(logits, ids, weights, rule: _Constants, OVERLAP: tl.constexpr) -> None:
    await_inputs(OVERLAP)
    experts, allowed, offsets = _lanes(rule)
    _logits, scores = _scores(tl.load(logits + offsets, allowed, 0.0), allowed, rule)
    picks, _sums = _by_lane(ids, None, experts, allowed, rule)
    by_lane = _weights(scores, picks, rule)
    for slot in range(rule.top_k):
        pair = tl.program_id(0).to(tl.int64) * rule.top_k + slot
        mine = allowed & (experts == tl.load(ids + pair))
        tl.store(weights + pair, tl.sum(tl.where(mine, by_lane, 0.0), 0))


@triton.jit
def _gradient_kernel(
    logits, ids, grad_weights, out, rule: _Constants, OVERLAP: tl.constexpr
) -> None:
    await_inputs(OVERLAP)
    experts, allowed, offsets = _lanes(rule)
    values, scores = _scores(tl.load(logits + offsets, allowed, 0.0), allowed, rule)
    picks, grad = _by_lane(ids, grad_weights, experts, allowed, rule)
    by_logarithm = tl.where(picks > 0, grad * scores * rule.scale, 0.0)  # of the score
    if rule.renormalize:
        total = _total(scores, picks)
        shares = tl.where(picks > 0, scores * picks / total, 0.0)
        by_logarithm = (by_logarithm - shares * tl.sum(by_logarithm, 0)) / total
    if rule.scoring == "softmax":
        by_logit = by_logarithm - scores * tl.sum(by_logarithm, 0)
    elif rule.scoring == "sigmoid":
        by_logit = by_logarithm * (1.0 - scores)
    else:
        by_logit = by_logarithm * (0.5 * tl.sigmoid(values) / _softplus(values))
    tl.store(out + offsets, by_logit, allowed)


def empty_routing(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def route(logits: Tensor, bias: Tensor | None, rule: Rule, gpu: Gpu) -> tuple[Tensor, Tensor]:
    """Contiguous [T, E] -> ids and weights [T, k], best first, for T > 0."""
    ids, weights = empty_routing(logits, rule.top_k)
    _launch(_route_kernel, rule, gpu, logits, Partials(), bias, None, ids, weights)
    return ids, weights


def route_tokens(
    x: Tensor,
    padding: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    selection_bias: Tensor | None,
    dtype: torch.dtype,
    softcap: float,
    rule: Rule,
    gpu: Gpu,
) -> tuple[Tensor, Tensor, Tensor]:
    """Contiguous [T, H] -> ids and weights [T, k], and logits [T, E] of `dtype`, in two launches.

    A token where `padding` [T, 1] is True gets ids of -1 and weights of 0.
    """
    partials = partial_logits(x, weight, bias, softcap, gpu)
    logits = x.new_empty(len(x), len(weight), dtype=dtype)
    ids, weights = empty_routing(logits, rule.top_k)
    _launch(_route_kernel, rule, gpu, logits, partials, selection_bias, padding, ids, weights)
    return ids, weights, logits


def weigh(logits: Tensor, ids: Tensor, rule: Rule, gpu: Gpu) -> Tensor:
    """The weights of given `ids`. For `route`'s own ids they are its weights, bit for bit."""
    weights = logits.new_empty(ids.shape, dtype=torch.float32)
    _launch(_weigh_kernel, rule._replace(top_k=ids.shape[1]), gpu, logits, ids, weights)
    return weights


def route_gradient(grad: Tensor, logits: Tensor, ids: Tensor, rule: Rule, gpu: Gpu) -> Tensor:
    """The weights' gradient [T, k] -> the logits' [T, E]."""
    out = logits.new_empty(logits.shape)
    _launch(_gradient_kernel, rule._replace(top_k=ids.shape[1]), gpu, logits, ids, grad, out)
    return out


def _launch(kernel: Any, rule: Rule, gpu: Gpu, logits: Tensor, *args: Any) -> None:
    """One program a token."""
    tokens, members = len(logits), logits.shape[1] // rule.num_groups
    padded = power_of_two(rule.num_groups), power_of_two(members)
    # Within one warp, no reduction needs shared memory or a barrier.
    warps = min(max(padded[0] * padded[1] // _EXPERTS_PER_WARP, 1), 8)
    fixed = _Constants(*map(tl.constexpr, (*rule, members, *padded)))
    launch(kernel, (tokens,), gpu, logits, *args, fixed, num_warps=warps)
