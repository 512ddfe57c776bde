"""The routed experts' weights, plain or quantised, and their state dicts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe.activations import Activation
from moe.distributed.groups import Group, Split
from moe.distributed.shards import Cut, Cuts, Shard, unwrap, whole_shape
from moe.distributed.split_module import SplitModule, check_uncast, divide
from moe.formats.registry import get_format
from moe.formats.weight import QuantizedWeight, Weight, as_projection, quantize
from moe.functional import gather_experts

WEIGHTS = ("gate_up", "down")
_SUFFIXES = {
    "values": "",
    "scales": "_scales",
    "zeros": "_zeros",
    "input_scale": "_input_scale",
    "global_scales": "_global_scales",
}


class _FormatName(str):
    """accelerate takes each key of a state dict to name an attribute that is a tensor."""

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        return torch.tensor(list(self.encode()), dtype=torch.uint8, device="cpu").to(
            *args, **kwargs
        )

    def __getattr__(self, name: str) -> Any:
        if name not in ("data_ptr", "device", "dtype", "shape"):
            raise AttributeError(name)
        return getattr(self.to("cpu"), name)


class ExpertWeights(SplitModule):
    """This rank's weights. Once quantised, `gate_up` and `down` are buffers of stored values."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(
        self,
        shape: tuple[int, int, int],
        activation: Activation,
        split: Split,
        bias: bool,
        **factory: Any,
    ) -> None:
        super().__init__(split)
        self.total_experts, hidden, inner = shape
        self.count = divide("num_experts", shape[0], split.ep_size, "expert-parallel ranks")
        inner = divide("intermediate_size", inner, split.tp_size, "tensor-parallel ranks")
        self.activation, self.parts = activation.name, 2 if activation.gated else 1
        self.shapes = (self.count, self.parts * inner, hidden), (self.count, hidden, inner)
        self._format: str | None = None
        self._dtypes: dict[str, torch.dtype] = {}  # of the quantised weights' buffers
        self._held: tuple[tuple[str, Tensor], ...] = ()  # the buffers that `_quantized` wraps
        self._quantized: tuple[QuantizedWeight, ...] = ()
        for name, sizes in zip(WEIGHTS, self.shapes, strict=True):
            self.add_parameter(name, sizes, **factory)
            self.add_parameter(f"{name}_bias", sizes[:2] if bias else None, **factory)
        self.reset_parameters()

    @property
    def format(self) -> str | None:
        return self._format and _FormatName(self._format)

    def weights(self) -> tuple[Weight, ...]:
        """This rank's `gate_up` and `down`, as `fused_experts` takes them."""
        if self._format is None:
            return self.gate_up, self.down
        buffers, dtypes = self._buffers, self._dtypes
        if self._held and all(buffers[n] is t and t.dtype == dtypes[n] for n, t in self._held):
            return self._quantized
        # Offloading hooks and functional_call swap buffers unseen. The old ones must not live on.
        if self._held and not torch.compiler.is_compiling():
            self._held, self._quantized = (), ()
        return self._wrap_buffers()

    def set_weights(self, gate_up: Weight, down: Weight) -> None:
        """Take this rank's weights, without copying them."""
        self._check_weights(gate_up, down)
        self._dtypes = {}
        for name, weight in zip(WEIGHTS, (gate_up, down), strict=True):
            trained = self._trains(name)
            for suffix in _SUFFIXES.values():
                if hasattr(self, name + suffix):
                    delattr(self, name + suffix)
            if isinstance(weight, QuantizedWeight):
                for field, tensor in weight.tensors().items():
                    self.register_buffer(name + _SUFFIXES[field], tensor)
                    self._dtypes[name + _SUFFIXES[field]] = tensor.dtype
            elif isinstance(weight, nn.Parameter):
                self.register_parameter(name, weight)
            else:
                self.register_parameter(name, nn.Parameter(weight.detach(), trained))
        self._format = gate_up.format if isinstance(gate_up, QuantizedWeight) else None
        self._buffers["format"] = None  # where accelerate puts the state dict's entry
        self._non_persistent_buffers_set.add("format")
        self._remember()

    def quantize(self, format: str, **options: Any) -> None:
        if self._format is None:
            self.check_not_under_fsdp("quantise the layer before fully_shard")
            if options.get("parts", 1) != 1 and self.parts == 1 and self.split.tp_size > 1:
                raise ValueError(
                    f"parts={options['parts']!r} scales gate and up apart, and {self.activation} "
                    "has no gate: leave it out"
                )
            self.set_weights(*(self._quantize(name, format, options) for name in WEIGHTS))
        elif get_format(format).name != self._format or options:
            raise ValueError(
                f"the layer is already {self._format}: quantise the original weights to {format}"
            )

    def cuts(self, name: str) -> Cuts:
        weight = "down" if name.startswith("down") else "gate_up"
        field, (by_expert, by_width) = name.removeprefix(weight), self._cuts(weight)
        if field == "_input_scale":
            return ()
        whole = name == "down_bias" or field == "_global_scales"
        if field in ("_scales", "_zeros"):  # One scale for a whole dimension is every rank's.
            stored = self.weights()[WEIGHTS.index(weight)]
            whole = as_projection(stored).block[by_width.dim - 1] == 0
            if getattr(self, name).shape[by_width.dim] % by_width.parts:
                by_width = by_width._replace(parts=1)  # A block spans the gate and up halves.
        return tuple(cut for cut in (by_expert, by_width)[: 1 if whole else 2] if cut.ranks > 1)

    def cut_by(self, name: str) -> list[Group]:
        return [self.split.tp if cut.dim else self.split.ep for cut in self.cuts(name)]

    def extra_repr(self) -> str:
        shapes = f"gate_up={list(self.shapes[0])}, down={list(self.shapes[1])}"
        return f"{shapes}, activation={self.activation!r}, format={self._format!r}"

    def _trains(self, name: str) -> bool:
        """Whether a plain weight that takes the place of `name` gets a gradient."""
        return self._format is not None or getattr(self, name).requires_grad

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
        whole = self.split.tp.join(weight, cut.dim, cut.parts)
        return quantize(whole, format, **options).shard(*cut)

    def _check_weights(self, gate_up: Weight, down: Weight) -> None:
        for name, weight, shape in zip(WEIGHTS, (gate_up, down), self.shapes, strict=True):
            if as_projection(weight, what=name).values.dim() != 3 or tuple(weight.shape) != shape:
                raise ValueError(
                    f"{name} has shape {list(weight.shape)}: this rank's is {list(shape)}"
                )
        gather_experts(gate_up, down, self.activation)

    def _wrap_buffers(self) -> tuple[QuantizedWeight, ...]:
        if self._format is None:
            return ()
        for name, dtype in self._dtypes.items():
            check_uncast(name, getattr(self, name), dtype)
        return tuple(_wrap(self._buffers, name, self._format) for name in WEIGHTS)

    def _remember(self) -> None:
        """Wrapping the buffers on every call costs too much."""
        self._quantized = self._wrap_buffers()
        self._held = tuple((name, getattr(self, name)) for name in self._dtypes)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._remember()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._format is not None:  # As a tensor, which is all that safetensors holds.
            destination[f"{prefix}format"] = _FormatName(self._format).to("cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if (name := state_dict.pop(f"{prefix}format", None)) is not None:
            self._adopt(state_dict, prefix, bytes(int(code) for code in name.tolist()).decode())
        elif self._format is not None and any(prefix + key in state_dict for key in WEIGHTS):
            raise ValueError(
                f"the layer is {self._format} and the state dict has no {prefix}format: load "
                "unquantised weights first, then call quantize()"
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._remember()

    def _adopt(self, state_dict: Any, prefix: str, format: str) -> None:
        """Cut quantised weights down to this rank's, and make buffers of their shapes if needed."""
        weights = [self._own_part(state_dict, prefix, name, format) for name in WEIGHTS]
        tensors = {
            name + _SUFFIXES[field]: tensor
            for name, weight in zip(WEIGHTS, weights, strict=True)
            for field, tensor in weight.tensors().items()
        }
        state_dict.update({prefix + name: tensor for name, tensor in tensors.items()})
        held = {name: getattr(self, name) for name in self._dtypes}
        if format != self._format or _layout(tensors) != _layout(held):
            self.check_not_under_fsdp(f"quantise the layer to {format} before fully_shard")
            self.set_weights(*(_empty_like(weight, self.down.device) for weight in weights))

    def _own_part(self, state_dict: Any, prefix: str, name: str, format: str) -> QuantizedWeight:
        key, cuts = prefix + name, self.cuts(name)
        if key not in state_dict or f"{key}_scales" not in state_dict:
            raise ValueError(f"the state dict is {format}: it needs {key} and {key}_scales")
        unwrap(state_dict[key], cuts, key)
        stored = {k: v.local if isinstance(v, Shard) else v for k, v in state_dict.items()}
        weight = _wrap(stored, key, format)
        if weight.shape == whole_shape(self.shapes[WEIGHTS.index(name)], cuts):
            for cut in cuts:
                weight = weight.shard(*cut)
        return weight

    def check_not_under_fsdp(self, remedy: str) -> None:
        if any(hasattr(parameter, "to_local") for parameter in self.parameters()):
            raise ValueError(f"FSDP holds the experts' weights in pieces: {remedy}")


def _wrap(stored: Any, name: str, format: str) -> QuantizedWeight:
    tensors = {field: stored.get(name + suffix) for field, suffix in _SUFFIXES.items()}
    return QuantizedWeight(format=format, **tensors)


def _layout(tensors: dict[str, Tensor]) -> object:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def _empty_like(weight: QuantizedWeight, device: torch.device) -> QuantizedWeight:
    return weight.map(lambda t: torch.empty_like(t, device=device), with_input_scale=True)
