"""The router: its parameters, and what training needs to know of its choices."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe.distributed.groups import Group, Split
from moe.distributed.shards import own_part
from moe.distributed.split_module import (
    SplitModule,
    check_count,
    check_number,
    check_uncast,
    divide,
)
from moe.formats.registry import PLAIN
from moe.inputs import Rule
from moe.nn.dense import autocast_dtype, linear
from moe.nn.expert_load import add_load, count_picks
from moe.ops.derivatives import needs_gradient, needs_reference
from moe.ops.linear import invariant_linear
from moe.ops.route import Gate, route, route_tokens
from moe.reference import EPSILON, SCORINGS, score
from moe.torch_compat import is_sharded_alone


class RouterOutput(NamedTuple):
    ids: Tensor  # [T, k], int32, best first; -1 for a given id that names no expert
    weights: Tensor  # [T, k], fp32
    logits: Tensor  # [T, E]


class RouterStats(NamedTuple):
    """What the router did with one call's tokens.

    Attributes:
        balance_loss: E times the sum, over experts, of the share of picks times the mean
            probability. It is 1 for an even load.
        z_loss: The mean squared logsumexp of the logits.
        token_counts: [E], int64: how many tokens picked each expert.
    """

    balance_loss: Tensor
    z_loss: Tensor
    token_counts: Tensor


class Router(SplitModule):
    """[T, H] -> a `RouterOutput`. Every rank holds all of it."""

    weight: Tensor
    bias: Tensor | None
    selection_bias: Tensor | None

    def __init__(
        self,
        shape: tuple[int, int],
        rule: Rule,
        split: Split,
        *,
        bias: bool,
        selection_bias: bool,
        logits_dtype: torch.dtype | None,
        softcap: float,
        **factory: Any,
    ) -> None:
        super().__init__(split)
        _check_rule(rule, shape[0])
        if logits_dtype is not None and logits_dtype not in PLAIN:
            raise ValueError(f"router_dtype={logits_dtype!r}: use torch.float32, or None")
        check_number("router_softcap", softcap, 0)
        self.logits_dtype, self.softcap = logits_dtype, softcap or None
        self.layer_dtype: torch.dtype = factory["dtype"]  # The weight itself may be wider.
        # As text: with dynamic=True, torch.compile makes a float attribute symbolic, finds that it
        # cannot stay so, and traces everything a second time.
        self._rule: tuple[Any, ...] = tuple(rule._replace(scale=repr(float(rule.scale))))  # type: ignore[arg-type]
        self.add_parameter("weight", shape, **factory)
        self.add_parameter("bias", shape[:1] if bias else None, **factory)
        shifts = self.weight.new_empty(shape[0], dtype=torch.float32) if selection_bias else None
        self.register_buffer("selection_bias", shifts)
        self.weight_remainder: Tensor | None = None  # No buffer: fully_shard allows no new ones.
        self.reset_parameters()

    @property
    def rule(self) -> Rule:
        top_k, scoring, renormalize, scale, num_groups, top_groups = self._rule
        return Rule(top_k, scoring, renormalize, float(scale), num_groups, top_groups)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for tensor in (self.selection_bias, self.weight_remainder):
            if tensor is not None:
                tensor.zero_()
        self._forget_load()

    def forward(
        self, x: Tensor, ids: Tensor | None = None, mask: Tensor | None = None
    ) -> RouterOutput:
        """`ids` [T, k] replace the picks. Rows where `mask` [T] is False add to no load."""
        (x, gate), shifts, rule = self._operands(x), self.selection_bias, self.rule
        if ids is not None:
            ids = ids.long()
            ids = ids.where((ids >= 0) & (ids < gate.weight.shape[0]), -1).int()
        if shifts is not None:
            check_uncast("selection_bias", shifts, torch.float32)
        # `route_tokens` has no gradient, and the order of its sums depends on the token count.
        if self.batch_invariant or needs_gradient(x, gate.weight, gate.bias) or needs_reference():
            logits = self._logits(x, gate)
            ids, weights = route(logits, shifts, rule, ids)
        elif ids is None:
            ids, weights, logits = route_tokens(x, gate, shifts, rule)
        else:  # The same logits as above, so that a replay of its own picks changes nothing.
            logits = route_tokens(x, gate, shifts, rule)[2]
            ids, weights = route(logits, shifts, rule, ids)
        if shifts is not None and self.training and torch.is_grad_enabled():
            add_load(self._load_on(ids.device), ids, mask)
        return RouterOutput(ids, weights, logits)

    def compile_kernels(self, x: Tensor, training: bool) -> RouterOutput:
        """For calls like this one, whose result it returns."""
        with torch.inference_mode(False), torch.no_grad():
            routed = self(x)
            self(x, routed.ids)
            route(routed.logits, self.selection_bias, self.rule)  # for many tokens
            if training:
                with torch.enable_grad():
                    logits = routed.logits.clone().requires_grad_()
                    route(logits, self.selection_bias, self.rule)[1].sum().backward()
        return routed

    def stats(self, routed: RouterOutput, mask: Tensor | None = None) -> RouterStats:
        logits, rule = routed.logits.float(), self.rule
        experts = logits.shape[1]
        tokens: Any = max(logits.shape[0], 1) if mask is None else mask.sum().clamp(min=1)
        if mask is not None:  # Padding may hold anything, NaN included.
            logits = logits.where(mask[:, None], 0)
        scores, sizes = score(logits, rule.scoring), logits.logsumexp(1)
        if rule.scoring != "softmax":
            scores = scores / (scores.sum(1, keepdim=True) + EPSILON)
        if mask is not None:
            scores, sizes = scores * mask[:, None], sizes * mask
        counts = count_picks(routed.ids, mask, experts)
        # Few operators with a gradient, since a small step waits for the host.
        shares = counts.float() * (experts / rule.top_k) / tokens / tokens
        return RouterStats((shares * scores).sum(), sizes.square().sum() / tokens, counts)

    def update_selection_bias(self, rate: float, group: Group) -> None:
        if (shifts := self.selection_bias) is None:
            raise ValueError("the layer has no selection bias: build it with selection_bias=True")
        check_uncast("selection_bias", shifts, torch.float32)
        load = group.sum(self.split.token_group.sum(self._load_on(shifts.device)))
        # In integers, an expert at the mean is exactly there.
        shifts.add_((load.sum() - load * load.shape[0]).sign(), alpha=rate)
        self._load.zero_()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """FSDP2 trains parameters of one dtype. An fp32 weight is cast, and the rest kept apart."""
        whole: Tensor | None = self._parameters.get(name)
        if name == "weight" and whole is not None and self._must_narrow(whole, param):
            whole = torch.zeros_like(whole, device="cpu") if whole.is_meta else whole.detach()
            self.weight_remainder = whole - whole.to(self.layer_dtype)
            param = nn.Parameter(param.detach().to(self.layer_dtype))  # type: ignore[union-attr]
        super().register_parameter(name, param)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.rule._asdict().items())

    def _must_narrow(self, whole: Tensor, new: Any) -> bool:
        if not hasattr(new, "to_local") or hasattr(whole, "to_local") or not new.requires_grad:
            return False
        wide = new.dtype == whole.dtype == self.logits_dtype == torch.float32 != self.layer_dtype
        return wide and not is_sharded_alone(self)  # Sharded by itself, it may stay fp32.

    def _operands(self, x: Tensor) -> tuple[Tensor, Gate]:
        """The tokens and the parameters, cast as autocast and `logits_dtype` ask."""
        share, wide = self.split.token_group.share, self.logits_dtype == torch.float32
        weight, bias = share(self.weight), share(self.bias)
        self._check_input(x, weight)
        if (remainder := self.weight_remainder) is not None:
            weight = weight + remainder.to(weight.device)
        if not wide and (dtype := autocast_dtype(x) or self.logits_dtype) is not None:
            x, weight, bias = (
                x.to(dtype),
                weight.to(dtype),
                None if bias is None else bias.to(dtype),
            )
        return x, Gate(weight, bias, wide, self.softcap or 0.0)

    def _logits(self, x: Tensor, gate: Gate) -> Tensor:
        if not self.batch_invariant:
            return gate.logits(x)
        wide_linear = partial(invariant_linear, dtype=torch.float32)
        return gate.logits(x, partial(linear, batch_invariant=True), wide_linear)

    def _check_input(self, x: Tensor, weight: Tensor) -> None:
        """Here and not in the layer: offloading hooks fetch the weight only for this call."""
        if x.device != weight.device:
            raise ValueError(f"x is on {x.device} and the layer on {weight.device}: move one")
        if x.dtype != weight.dtype and (
            x.dtype not in PLAIN or not (self.logits_dtype or autocast_dtype(x))
        ):
            raise ValueError(
                f"x has dtype {x.dtype} and the layer {weight.dtype}: cast one of them, or "
                "use torch.autocast"
            )

    def _forget_load(self) -> None:
        """The picks since the last update. No buffer: DDP would overwrite it with rank 0's."""
        if self.selection_bias is not None:
            with torch.inference_mode(False):
                self._load = torch.zeros_like(self.selection_bias, dtype=torch.int64)

    def _load_on(self, device: torch.device) -> Tensor:
        """FSDP and accelerate move a module's buffers without going through `_apply`."""
        if (load := self._load).device != device:
            self._load = torch.zeros_like(load, device=device) if load.is_meta else load.to(device)
        return self._load

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        probe = torch.empty(0, dtype=self.layer_dtype, device="cpu")
        self.layer_dtype = (probe := fn(probe)).dtype
        if self.weight_remainder is not None and not (probe.is_cpu or probe.is_meta):
            self.weight_remainder = self.weight_remainder.to(probe.device)
        super()._apply(fn, recurse)
        if self.selection_bias is not None and self._load.device != self.selection_bias.device:
            self._forget_load()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.weight_remainder is not None:
            destination[f"{prefix}weight_remainder"] = self.weight_remainder

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        weight, remainder, shifts = (
            prefix + name for name in ("weight", "weight_remainder", "selection_bias")
        )
        if weight in state and self.weight_remainder is not None:
            self.weight_remainder.copy_(state.pop(remainder, torch.zeros(())))
        elif weight in state and remainder in state:
            rest_of_weight = own_part(state.pop(remainder), state[weight], (), remainder)
            state[weight] = state[weight] + rest_of_weight.to(state[weight].device)
        if self.selection_bias is not None and isinstance(state.get(shifts), Tensor):
            # The buffer may have been cast, and `assign=True` takes any dtype.
            self.selection_bias, state[shifts] = self.selection_bias.float(), state[shifts].float()
        super()._load_from_state_dict(state, prefix, *rest)
        self._forget_load()


def _check_rule(rule: Rule, experts: int) -> None:
    for name in ("top_k", "num_groups", "top_groups"):
        check_count(name, getattr(rule, name))
    if rule.scoring not in SCORINGS:
        raise ValueError(f"scoring={rule.scoring!r} is unknown: use one of {', '.join(SCORINGS)}")
    check_number("routed_scaling_factor", rule.scale)
    if rule.top_k > experts:
        raise ValueError(f"top_k={rule.top_k}: it must be at most num_experts={experts}")
    if rule.top_groups > rule.num_groups:
        raise ValueError(
            f"top_groups={rule.top_groups}: it must be at most num_groups={rule.num_groups}"
        )
    open_experts = rule.top_groups * divide("num_experts", experts, rule.num_groups, "groups")
    if rule.top_k > open_experts:
        raise ValueError(
            f"top_k={rule.top_k}, but top_groups={rule.top_groups} of num_groups="
            f"{rule.num_groups} hold only {open_experts} experts: raise top_groups"
        )
