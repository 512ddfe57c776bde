"""The routed experts as a module: their call, and their low-rank adapters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe import torch_compat
from moe.activations import Activation
from moe.distributed.groups import Split
from moe.distributed.shards import Cuts
from moe.distributed.split_module import check_count, check_number
from moe.formats.registry import plain_format
from moe.functional import fused_experts, warmup_experts
from moe.inputs import LoRA
from moe.nn import loaders
from moe.nn.dense import autocast_dtype
from moe.nn.expert_weights import ExpertWeights, can_read
from moe.nn.quantized_state import WEIGHTS

FACTORS = ("gate_up_lora_a", "gate_up_lora_b", "down_lora_a", "down_lora_b")
_ADAPTERS = (*FACTORS, "lora_alpha")
_AS_SAVED = "first call add_lora() with the saved rank, or use load_state_dict()"
loaders.register(loaders.Companions(WEIGHTS, _ADAPTERS, _AS_SAVED))


class RoutedExperts(ExpertWeights):
    """This rank's experts."""

    gate_up_lora_a: Tensor
    gate_up_lora_b: Tensor
    down_lora_a: Tensor
    down_lora_b: Tensor
    lora_alpha: Tensor
    # The buffer that `_alpha` was last read from, and how often it had been written to by then.
    _alpha_source: tuple[Tensor | None, int | None] = None, None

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
        self._alpha = "0.0"  # As text, since torch.compile would make a float symbolic.
        self._frozen: tuple[str, ...] = ()  # the parameters that `add_lora` froze

    @property
    def alpha(self) -> float:
        """The host's copy of `lora_alpha`, read again if a loader has changed that buffer."""
        if self.lora_rank and self._alpha_is_stale():
            buffer = self.lora_alpha
            if not buffer.is_meta and buffer != float(self._alpha):  # Being cast is no change.
                self._alpha = repr(float(buffer))
            self._alpha_source = buffer, torch_compat.write_count(buffer)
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
        """Compile for calls like this one, within `warmup_experts`' `max_tokens` and `training`."""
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
        self._set_alpha(self.alpha)
        weights = [w if isinstance(w, Tensor) else w.dequantize(dtype) for w in self.weights()]
        for weight, (a, b, scale) in zip(weights, self._adapters(), strict=True):
            with torch.autocast("cuda" if weight.is_cuda else "cpu", enabled=False):
                for expert, matrix in enumerate(weight):  # One at a time bounds the fp32 copies.
                    factors = b[expert].float(), a[expert].float()
                    matrix.copy_(matrix.float().addmm(*factors, alpha=scale))
        for name in _ADAPTERS:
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
        lora = f", lora_rank={self.lora_rank}, lora_alpha={self.alpha}" if self.lora_rank else ""
        return super().extra_repr() + lora

    def _narrows(self, x: Tensor) -> bool:
        """Whether `x` must be cast to bfloat16, since quantised kernels take 16-bit inputs."""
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
        share = self.split.tp.share
        first, second = share(self.gate_up_lora_a), self.down_lora_a
        if self._can_read_alpha():
            alpha = self.alpha
        else:  # The factors make up for any change, on the device. The ratio is normally 1.
            alpha, buffer = float(self._alpha) or 1.0, self.lora_alpha
            ratio = torch.where(buffer == alpha, 1.0, buffer / alpha).float()[None]
            first, second = ((factor * ratio).to(factor.dtype) for factor in (first, second))
        scale = alpha / self.lora_rank
        return LoRA(first, self.gate_up_lora_b, scale), LoRA(second, share(self.down_lora_b), scale)

    def _alpha_is_stale(self) -> bool:
        source, writes = self._alpha_source
        buffer = self.lora_alpha
        return buffer is not source or writes is None or writes != torch_compat.write_count(buffer)

    def _can_read_alpha(self) -> bool:
        """Whether a call may use `alpha`. It may wait for the GPU once, for a new buffer."""
        if torch.compiler.is_compiling():
            return False
        if not self._alpha_is_stale() or (buffer := self.lora_alpha).is_meta:
            return True
        # DDP writes to every buffer before every pass, which must not make the host wait.
        return can_read(buffer) and (not buffer.is_cuda or buffer is not self._alpha_source[0])

    def _set_alpha(self, alpha: float, device: torch.device | None = None) -> None:
        """In place if that can be, since a state dict or a compiled graph may hold the buffer."""
        self._alpha, buffer = repr(float(alpha)), self._buffers.get("lora_alpha")
        device = device or self.lora_alpha.device
        with torch.inference_mode(False):
            usable = isinstance(buffer, nn.Parameter) and buffer.dtype == torch.float64
            if buffer is None or not usable or buffer.device != device or buffer.is_inference():
                # It is a buffer of this class, since torch.compile takes a plain fp64 scalar on the
                # CPU for a Python float, and then traces everything a second time.
                empty = torch.empty((), dtype=torch.float64, device=device)
                self.register_buffer("lora_alpha", buffer := nn.Parameter(empty, False))
            buffer.fill_(alpha)
        self._alpha_source = buffer, torch_compat.write_count(buffer)

    def _factor_shapes(self, rank: int, alpha: float, dtype: torch.dtype) -> dict[str, Any]:
        """The shapes of new adapters, which are refused here if they cannot be added."""
        check_count("rank", rank)
        check_number("alpha", alpha)
        plain_format(dtype, "an adapter")
        if self.lora_rank:
            raise ValueError("the layer already has adapters: call merge_lora() first")
        self.check_not_under_fsdp("add the adapters before fully_shard")
        shapes = {}
        for name, (experts, rows, columns) in zip(WEIGHTS, self.shapes, strict=True):
            shapes[f"{name}_lora_a"] = experts, rank, columns
            shapes[f"{name}_lora_b"] = experts, rows, rank
        return shapes

    def _add_factors(self, rank: int, alpha: float, dtype: torch.dtype) -> None:
        shapes = self._factor_shapes(rank, alpha, dtype)
        self._frozen = tuple(name for name, p in self.named_parameters() if p.requires_grad)
        self.requires_grad_(False).zero_grad()
        self.lora_rank = rank
        for name, shape in shapes.items():
            self.add_parameter(name, shape, device=self.down.device, dtype=dtype)
        self._set_alpha(alpha, self.down.device)

    def _trains(self, name: str) -> bool:
        return not self.lora_rank and super()._trains(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        alpha = self.alpha
        super()._apply(fn, recurse)
        if self.lora_rank:  # `to_empty` has dropped the buffer's value.
            self._set_alpha(alpha)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ADAPTERS and not self.lora_rank:
            raise ValueError(f"the layer has no adapters, and would ignore {name}: {_AS_SAVED}")
        if name == "lora_alpha":
            self.register_buffer(name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        alpha = repr(self.alpha)
        return super().__getstate__() | {"_alpha": alpha, "_alpha_source": (None, None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.lora_rank:  # Older pickles hold the buffer in fp32.
            self._set_alpha(float(self._alpha))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        alpha = self.alpha
        if self.lora_rank and self.lora_alpha.dtype != torch.float64:
            self._set_alpha(alpha)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.lora_rank and self.lora_alpha.is_meta:
            destination[f"{prefix}lora_alpha"] = torch.tensor(
                alpha, dtype=torch.float64, device="cpu"
            )

    def _targets(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        """A layer takes on the adapters that a state dict has, as it does a format."""
        targets = super()._targets(state, prefix)
        given = {name: state[prefix + name] for name in _ADAPTERS if prefix + name in state}
        if not given:
            return targets
        if not self.lora_rank and len(given) < len(_ADAPTERS):
            raise ValueError(
                f"the state dict has only some of {', '.join(_ADAPTERS)}: save them all, or call "
                "add_lora() before loading"
            )
        first: Any = given.get(FACTORS[0])
        rank = first.shape[1] if getattr(first, "ndim", 0) == 3 else self.lora_rank or 1
        if self.lora_rank not in (0, rank):
            raise ValueError(
                f"the state dict's adapters have rank {rank}, and the layer's {self.lora_rank}: "
                "load it into a layer that has none"
            )
        alpha = self._given_alpha(state, prefix)
        if not self.lora_rank:
            for name, shape in self._factor_shapes(rank, alpha, first.dtype).items():
                targets[name] = torch.empty(shape, device="meta")
        if "lora_alpha" in given:
            value = torch.tensor(alpha, dtype=torch.float64, device="cpu")
            targets["lora_alpha"] = state[f"{prefix}lora_alpha"] = value
        return targets

    def _given_alpha(self, state: dict[str, Any], prefix: str) -> float:
        value = state.get(f"{prefix}lora_alpha", self.alpha)
        if isinstance(value, Tensor) and value.numel() == 1:
            value = self.alpha if value.is_meta else value.item()
        check_number(f"{prefix}lora_alpha", value)
        return float(value)

    def _adopt(self, state: dict[str, Any], prefix: str) -> None:
        if (alpha := state.get(f"{prefix}lora_alpha")) is not None:
            if not self.lora_rank:
                first = state[prefix + FACTORS[0]]
                self._add_factors(first.shape[1], float(alpha), first.dtype)
            self._set_alpha(float(alpha))
            state[f"{prefix}lora_alpha"] = self.lora_alpha.clone()
        super()._adopt(state, prefix)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        if self.lora_rank:  # `assign=True` may have moved the factors off the meta device.
            assigned = metadata.get("assign_to_params_buffers")
            self._set_alpha(self.alpha, self.down_lora_a.device if assigned else None)
