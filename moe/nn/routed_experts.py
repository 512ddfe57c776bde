"""The routed experts as a module: their call, and their low-rank adapters."""

from typing import Any

import torch
from torch import Tensor

from moe.activations import Activation
from moe.distributed.groups import Split
from moe.distributed.shards import Cuts
from moe.distributed.split_module import check_count, check_number
from moe.formats.registry import plain_format
from moe.functional import fused_experts, warmup_experts
from moe.inputs import LoRA
from moe.nn.dense import autocast_dtype
from moe.nn.expert_weights import WEIGHTS, ExpertWeights

FACTORS = ("gate_up_lora_a", "gate_up_lora_b", "down_lora_a", "down_lora_b")


class RoutedExperts(ExpertWeights):
    """This rank's experts."""

    gate_up_lora_a: Tensor
    gate_up_lora_b: Tensor
    down_lora_a: Tensor
    down_lora_b: Tensor

    def __init__(
        self,
        shape: tuple[int, int, int],
        activation: Activation,
        split: Split,
        *,
        bias: bool,
        weight_on_input: bool,
        **factory: Any,
    ) -> None:
        super().__init__(shape, activation, split, bias, **factory)
        self.weight_on_input = weight_on_input
        self.lora_rank = 0
        self._alpha = "0.0"  # As text, for the same reason as the router's rule.
        self._frozen: tuple[str, ...] = ()  # by `add_lora`

    @property
    def alpha(self) -> float:
        return float(self._alpha)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """[T, H] -> this rank's term of [T, H]. `ids` count over all ranks' experts."""
        if self._narrows(x):
            return self.forward(x.bfloat16(), ids, weights).float()
        gate_up, down = self.weights()
        if first := self.split.ep.rank * self.count:
            ids = ids - first
        return fused_experts(x, gate_up, down, ids, weights, self.activation, **self._keywords())

    def compile_kernels(self, x: Tensor, ids: Tensor, weights: Tensor, **limits: Any) -> None:
        """For calls like this one. `limits` are `warmup_experts`' `max_tokens` and `training`."""
        gate_up, down = self.weights()
        arguments = x.bfloat16() if self._narrows(x) else x, gate_up, down, ids, weights
        for training in {False, limits.pop("training")}:
            with torch.set_grad_enabled(training):
                keywords = self._keywords() | limits
                warmup_experts(*arguments, self.activation, training=training, **keywords)

    def add_lora(self, rank: int, alpha: float, dtype: torch.dtype) -> None:
        self._add_factors(rank, alpha, dtype)
        for name in FACTORS:
            self.reset_parameter(name)

    @torch.no_grad()
    def merge_lora(self, dtype: torch.dtype) -> None:
        """Quantised weights become plain ones of `dtype`."""
        if not self.lora_rank:
            raise ValueError("the layer has no adapters to merge: call add_lora() first")
        self.check_not_under_fsdp("save the adapters, and merge them into an unsharded layer")
        weights = [w if isinstance(w, Tensor) else w.dequantize(dtype) for w in self.weights()]
        for weight, (a, b, scale) in zip(weights, self._adapters(), strict=True):
            with torch.autocast("cuda" if weight.is_cuda else "cpu", enabled=False):
                for expert, matrix in enumerate(weight):  # One at a time bounds the fp32 copies.
                    factors = b[expert].float(), a[expert].float()
                    matrix.copy_(matrix.float().addmm(*factors, alpha=scale))
        for name in (*FACTORS, "lora_alpha"):
            delattr(self, name)
        self.lora_rank = 0
        self.set_weights(*weights)
        for name in self._frozen:
            getattr(self, name).requires_grad_()

    def cuts(self, name: str) -> Cuts:
        """A factor is cut along the side that it shares with its weight."""
        weight, _, factor = name.partition("_lora_")
        if not factor:
            return () if name == "lora_alpha" else super().cuts(name)
        return tuple(cut for cut in super().cuts(weight) if cut.dim != (1 if factor == "a" else 2))

    def extra_repr(self) -> str:
        lora = f", lora_rank={self.lora_rank}, lora_alpha={self._alpha}" if self.lora_rank else ""
        return super().extra_repr() + lora

    def _narrows(self, x: Tensor) -> bool:
        """Quantised kernels take 16-bit inputs."""
        return self._format is not None and x.dtype == torch.float32 and autocast_dtype(x) is None

    def _keywords(self) -> dict[str, Any]:
        keywords: dict[str, Any] = {
            "gate_up_bias": self.gate_up_bias,
            "down_bias": self.split.tp.once(self.down_bias),
            "total_experts": self.total_experts,
            "weight_on_input": self.weight_on_input,
            "batch_invariant": self.batch_invariant,
        }
        if self.lora_rank:
            keywords["gate_up_lora"], keywords["down_lora"] = self._adapters()
        return keywords

    def _adapters(self) -> tuple[LoRA, LoRA]:
        share, scale = self.split.tp.share, float(self._alpha) / self.lora_rank
        return (
            LoRA(share(self.gate_up_lora_a), self.gate_up_lora_b, scale),
            LoRA(self.down_lora_a, share(self.down_lora_b), scale),
        )

    def _add_factors(self, rank: int, alpha: float, dtype: torch.dtype) -> None:
        check_count("rank", rank)
        check_number("alpha", alpha)
        plain_format(dtype, "an adapter")
        if self.lora_rank:
            raise ValueError("the layer already has adapters: call merge_lora() first")
        self.check_not_under_fsdp("add the adapters before fully_shard")
        self._frozen = tuple(name for name, p in self.named_parameters() if p.requires_grad)
        self.requires_grad_(False).zero_grad()
        factory = {"device": self.down.device, "dtype": dtype}
        for name, (experts, rows, depth) in zip(WEIGHTS, self.shapes, strict=True):
            self.add_parameter(f"{name}_lora_a", (experts, rank, depth), **factory)
            self.add_parameter(f"{name}_lora_b", (experts, rows, rank), **factory)
        self.lora_rank = rank
        self._set_alpha(alpha)

    def _set_alpha(self, alpha: float) -> None:
        """Reading the buffer would make the host wait. accelerate wants one for each saved key."""
        self._alpha = repr(float(alpha))
        self.register_buffer("lora_alpha", torch.tensor(self.alpha, device=self.down.device))

    def _trains(self, name: str) -> bool:
        return not self.lora_rank and super()._trains(name)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.lora_rank:
            alpha = torch.tensor(self.alpha, dtype=torch.float64, device="cpu")
            destination[f"{prefix}lora_alpha"] = alpha

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """A layer takes on the adapters that a state dict has, as it does a format."""
        factors = {name: state_dict.get(prefix + name) for name in FACTORS}
        alpha = state_dict.get(f"{prefix}lora_alpha")
        if (first := factors[FACTORS[0]]) is not None:
            if self.lora_rank not in (0, first.shape[1]):
                raise ValueError(
                    f"the state dict's adapters have rank {first.shape[1]}, and the layer's "
                    f"{self.lora_rank}: load it into a layer that has none"
                )
            if not self.lora_rank:
                if alpha is None or any(factor is None for factor in factors.values()):
                    raise ValueError(
                        f"the state dict has only some of {', '.join(FACTORS)} and lora_alpha: "
                        "save them all, or call add_lora() before loading"
                    )
                self._add_factors(first.shape[1], float(alpha), first.dtype)
        if alpha is not None and self.lora_rank:
            self._set_alpha(float(alpha))
            state_dict[f"{prefix}lora_alpha"] = self.lora_alpha
        super()._load_from_state_dict(state_dict, prefix, *rest)
