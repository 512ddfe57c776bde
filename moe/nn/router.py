"""The router: its parameters, and what training needs to know of its choices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.distributed.groups import Group, Split
from moe.distributed.split_module import SplitModule, check_count, check_number, divide
from moe.formats.registry import PLAIN
from moe.inputs import Rule
from moe.ops.route import route, wide_logits
from moe.reference import EPSILON, SCORINGS, score


class RouterOutput(NamedTuple):
    ids: Tensor  # [T, k], int32, best first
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
        # As text: with dynamic=True, torch.compile makes a float attribute symbolic, finds that it
        # cannot stay so, and traces everything a second time.
        self._rule: tuple[Any, ...] = tuple(rule._replace(scale=repr(float(rule.scale))))  # type: ignore[arg-type]
        self.add_parameter("weight", shape, **factory)
        self.add_parameter("bias", shape[:1] if bias else None, **factory)
        shifts = self.weight.new_empty(shape[0], dtype=torch.float32) if selection_bias else None
        self.register_buffer("selection_bias", shifts)
        self.reset_parameters()

    @property
    def rule(self) -> Rule:
        top_k, scoring, renormalize, scale, num_groups, top_groups = self._rule
        return Rule(top_k, scoring, renormalize, float(scale), num_groups, top_groups)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.selection_bias is not None:
            self.selection_bias.zero_()
        self._forget_load()

    def forward(self, x: Tensor) -> RouterOutput:
        logits, shifts = self._logits(x), self.selection_bias
        if (cap := self.softcap) is not None:
            logits = (logits / cap).tanh() * cap
        ids, weights = route(logits, shifts, self.rule)
        if shifts is not None and self.training and torch.is_grad_enabled():
            # Checkpointing may count a pass twice. The update only compares experts.
            self._load.add_(_count(ids, logits.shape[1]))
        return RouterOutput(ids, weights, logits)

    def stats(self, routed: RouterOutput) -> RouterStats:
        logits = routed.logits.float()
        experts, tokens = logits.shape[1], max(logits.shape[0], 1)
        counts, scores = _count(routed.ids, experts), score(logits, self.rule.scoring)
        if self.rule.scoring != "softmax":
            scores = scores / (scores.sum(1, keepdim=True) + EPSILON)
        shares = counts.float() / (tokens * self.rule.top_k)
        balance = (shares * scores.sum(0)).sum() * experts / tokens
        return RouterStats(balance, logits.logsumexp(1).square().sum() / tokens, counts)

    def update_selection_bias(self, rate: float, group: Group) -> None:
        if self.selection_bias is None:
            raise ValueError("the layer has no selection bias: build it with selection_bias=True")
        load = group.sum(self.split.token_group.sum(self._load))
        # In integers, an expert at the mean is exactly there.
        self.selection_bias.add_((load.sum() - load * load.shape[0]).sign(), alpha=rate)
        self._load.zero_()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.rule._asdict().items())

    def _logits(self, x: Tensor) -> Tensor:
        share, dtype = self.split.token_group.share, self.logits_dtype
        weight, bias = share(self.weight), share(self.bias)
        if dtype is None:
            return F.linear(x, weight, bias)
        if dtype == torch.float32:
            operands = (x, weight) if x.dtype == weight.dtype else (x.float(), weight.float())
            logits = wide_logits(*operands)
        else:
            logits = F.linear(x.to(dtype), weight.to(dtype))
        return logits if bias is None else logits + bias.to(dtype)

    def _forget_load(self) -> None:
        """The picks since the last update. No buffer: DDP would overwrite it with rank 0's."""
        if self.selection_bias is not None:
            with torch.inference_mode(False):
                self._load = torch.zeros_like(self.selection_bias, dtype=torch.int64)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if self.selection_bias is not None and self._load.device != self.selection_bias.device:
            self._forget_load()
        return self

    def _load_from_state_dict(self, *args: Any) -> None:  # type: ignore[override]
        super()._load_from_state_dict(*args)
        if self.selection_bias is not None:
            self.selection_bias = self.selection_bias.float()  # `assign=True` takes any dtype.
        self._forget_load()


def _count(ids: Tensor, experts: int) -> Tensor:
    """`torch.bincount` would make the host wait."""
    picks = ids.flatten().long()
    return picks.new_zeros(experts).scatter_add(0, picks, torch.ones_like(picks))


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
