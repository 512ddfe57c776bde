"""The routed experts' weights, plain or quantised, as a module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe.activations import Activation
from moe.distributed.groups import Split
from moe.distributed.shards import Cut, Cuts, Shard, unwrap, whole_shape
from moe.distributed.split_module import SplitModule, divide
from moe.formats.weight import QuantizedWeight, Weight, as_projection, quantize
from moe.functional import fused_experts, gather_experts
from moe.inputs import Routing
from moe.ops import dispatch

_WEIGHTS = ("gate_up", "down")
_SUFFIXES = {
    "values": "",
    "scales": "_scales",
    "zeros": "_zeros",
    "input_scale": "_input_scale",
    "global_scales": "_global_scales",
}


class RoutedExperts(SplitModule):
    """This rank's experts. Once quantised, `gate_up` and `down` are buffers of stored values."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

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
        super().__init__(split)
        self.total_experts, hidden, inner = shape
        self.count = divide("num_experts", shape[0], split.ep_size, "expert-parallel ranks")
        inner = divide("intermediate_size", inner, split.tp_size, "tensor-parallel ranks")
        self.activation, self.parts = activation.name, 2 if activation.gated else 1
        self.weight_on_input = weight_on_input
        self.format: str | None = None
        # Cached, since building these on every call costs too much.
        self._quantized: tuple[QuantizedWeight, ...] = ()
        self._shapes = (self.count, self.parts * inner, hidden), (self.count, hidden, inner)
        for name, sizes in zip(_WEIGHTS, self._shapes, strict=True):
            self.add_parameter(name, sizes, **factory)
            self.add_parameter(f"{name}_bias", sizes[:2] if bias else None, **factory)
        self.reset_parameters()

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """[T, H] -> this rank's term of [T, H]. `ids` count over all ranks' experts."""
        if self.format and x.dtype == torch.float32:  # Quantised kernels take 16-bit inputs.
            kind = x.device.type
            if kind == "meta" or not torch.is_autocast_enabled(kind):
                return self.forward(x.bfloat16(), ids, weights).float()
        gate_up, down = self.weights()
        first = self.split.ep.rank * self.count
        return fused_experts(
            x,
            gate_up,
            down,
            ids - first if first else ids,
            weights,
            self.activation,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.split.tp.once(self.down_bias),
            total_experts=self.total_experts,
            weight_on_input=self.weight_on_input,
        )

    def weights(self) -> tuple[Weight, ...]:
        """This rank's `gate_up` and `down`, as `fused_experts` takes them."""
        if self.format is None:
            return self.gate_up, self.down
        if self._quantized[0].values is self.gate_up and self._quantized[1].values is self.down:
            return self._quantized
        return self._wrap_buffers()  # Offloading hooks and functional_call swap buffers unseen.

    def set_weights(self, gate_up: Weight, down: Weight) -> None:
        """Take this rank's weights, without copying them."""
        self._check_weights(gate_up, down)
        for name, weight in zip(_WEIGHTS, (gate_up, down), strict=True):
            trained = self.format is not None or getattr(self, name).requires_grad
            for suffix in _SUFFIXES.values():
                if hasattr(self, name + suffix):
                    delattr(self, name + suffix)
            if isinstance(weight, QuantizedWeight):
                for field, tensor in weight.tensors().items():
                    self.register_buffer(name + _SUFFIXES[field], tensor)
            elif isinstance(weight, nn.Parameter):
                self.register_parameter(name, weight)
            else:
                self.register_parameter(name, nn.Parameter(weight.detach(), trained))
        self.format = gate_up.format if isinstance(gate_up, QuantizedWeight) else None
        self._quantized = self._wrap_buffers()

    def quantize(self, format: str, **options: Any) -> None:
        if self.format is None:
            self._check_not_under_fsdp("quantise the layer before fully_shard")
            self.set_weights(*(self._quantize(name, format, options) for name in _WEIGHTS))
        elif format != self.format or options:
            raise ValueError(
                f"the layer is already {self.format}: quantise the original weights to {format}"
            )

    def compile_kernels(
        self, dtype: torch.dtype, top_k: int, training: bool, max_tokens: int | None
    ) -> None:
        self._check_not_under_fsdp("call unshard() before warmup()")
        if self.weight_on_input:  # Each pick is then a token.
            top_k, max_tokens = 1, max_tokens and max_tokens * top_k
        if self.format and dtype == torch.float32:
            dtype = torch.bfloat16
        gate_up, down = (w if self.format else w.to(dtype) for w in self.weights())  # type: ignore[arg-type]
        x = torch.empty(1, down.shape[1], dtype=dtype, device="meta")
        routing = Routing(*(x.new_empty(1, top_k, dtype=t) for t in (torch.int32, torch.float32)))
        for with_gradients in {False, training}:
            with torch.set_grad_enabled(with_gradients):
                biases = self.gate_up_bias, self.split.tp.once(self.down_bias)
            experts = gather_experts(gate_up, down, self.activation, *biases, self.total_experts)
            dispatch.compile_all(x, routing, experts, with_gradients, max_tokens)

    def cuts(self, name: str) -> Cuts:
        weight = "down" if name.startswith("down") else "gate_up"
        field, (by_expert, by_width) = name.removeprefix(weight), self._cuts(weight)
        if field == "_input_scale":
            return ()
        whole = name == "down_bias" or field == "_global_scales"
        if field in ("_scales", "_zeros"):  # One scale for a whole dimension is every rank's.
            stored = self.weights()[_WEIGHTS.index(weight)]
            whole = as_projection(stored).block[by_width.dim - 1] == 0
            if getattr(self, name).shape[by_width.dim] % by_width.parts:
                by_width = by_width._replace(parts=1)  # A block spans the gate and up halves.
        return tuple(cut for cut in (by_expert, by_width)[: 1 if whole else 2] if cut.ranks > 1)

    def extra_repr(self) -> str:
        shapes = f"gate_up={list(self._shapes[0])}, down={list(self._shapes[1])}"
        return f"{shapes}, activation={self.activation!r}, format={self.format!r}"

    def _cuts(self, weight: str) -> tuple[Cut, Cut]:
        tp, ep = self.split.tp[1:], self.split.ep[1:]
        return Cut(0, *ep), Cut(2, *tp) if weight == "down" else Cut(1, *tp, self.parts)

    def _quantize(self, name: str, format: str, options: dict[str, Any]) -> QuantizedWeight:
        """Under tensor parallelism the whole weight is quantised, so the split changes no value."""
        weight, (_, cut) = getattr(self, name).detach(), self._cuts(name)
        if "parts" in options and name == "down":
            options = options | {"parts": 1}
        if cut.ranks == 1:
            return quantize(weight, format, **options)
        slices = self.split.tp.gather(weight.contiguous()).unflatten(cut.dim + 1, (cut.parts, -1))
        whole = slices.movedim(0, cut.dim + 1).flatten(cut.dim, cut.dim + 2)
        return quantize(whole, format, **options).shard(*cut)

    def _check_weights(self, gate_up: Weight, down: Weight) -> None:
        for name, weight, shape in zip(_WEIGHTS, (gate_up, down), self._shapes, strict=True):
            if as_projection(weight, what=name).values.dim() != 3 or tuple(weight.shape) != shape:
                raise ValueError(
                    f"{name} has shape {list(weight.shape)}: this rank's is {list(shape)}"
                )
        gather_experts(gate_up, down, self.activation)

    def _check_not_under_fsdp(self, remedy: str) -> None:
        if hasattr(self.gate_up, "to_local"):
            raise ValueError(f"FSDP holds the experts' weights in pieces: {remedy}")

    def _wrap_buffers(self) -> tuple[QuantizedWeight, ...]:
        if self.format is None:
            return ()
        return tuple(_wrap(self._buffers, name, self.format) for name in _WEIGHTS)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._quantized = self._wrap_buffers()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.format is not None:  # As a tensor, which is all that safetensors holds.
            name = list(self.format.encode())
            destination[f"{prefix}format"] = torch.tensor(name, dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if (name := state_dict.pop(f"{prefix}format", None)) is not None:
            self._adopt(state_dict, prefix, bytes(int(code) for code in name.tolist()).decode())
        elif self.format is not None and any(prefix + key in state_dict for key in _WEIGHTS):
            raise ValueError(
                f"the layer is {self.format} and the state dict has no {prefix}format: load "
                "unquantised weights first, then call quantize()"
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._quantized = self._wrap_buffers()

    def _adopt(self, state_dict: Any, prefix: str, format: str) -> None:
        """Cut quantised weights down to this rank's, and make buffers of their shapes if needed."""
        weights = [self._own_part(state_dict, prefix, name, format) for name in _WEIGHTS]
        for name, weight in zip(_WEIGHTS, weights, strict=True):
            state_dict.update(
                {prefix + name + _SUFFIXES[f]: t for f, t in weight.tensors().items()}
            )
        if [_layout(weight) for weight in weights] != [_layout(old) for old in self._quantized]:
            self.set_weights(*(_empty_like(weight, self.down.device) for weight in weights))

    def _own_part(self, state_dict: Any, prefix: str, name: str, format: str) -> QuantizedWeight:
        key, cuts = prefix + name, self.cuts(name)
        if key not in state_dict or f"{key}_scales" not in state_dict:
            raise ValueError(f"the state dict is {format}: it needs {key} and {key}_scales")
        unwrap(state_dict[key], cuts, key)
        stored = {k: v.local if isinstance(v, Shard) else v for k, v in state_dict.items()}
        weight = _wrap(stored, key, format)
        if weight.shape == whole_shape(self._shapes[_WEIGHTS.index(name)], cuts):
            for cut in cuts:
                weight = weight.shard(*cut)
        return weight


def _wrap(stored: Any, name: str, format: str) -> QuantizedWeight:
    tensors = {field: stored.get(name + suffix) for field, suffix in _SUFFIXES.items()}
    return QuantizedWeight(format=format, **tensors)


def _layout(weight: QuantizedWeight) -> object:
    return weight.format, {field: (t.shape, t.dtype) for field, t in weight.tensors().items()}


def _empty_like(weight: QuantizedWeight, device: torch.device) -> QuantizedWeight:
    return weight.map(lambda t: torch.empty_like(t, device=device), with_input_scale=True)
