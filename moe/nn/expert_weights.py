"""The routed experts' weights, plain or quantised, and their state dicts."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe import torch_compat
from moe.activations import Activation
from moe.distributed.groups import Group, Split
from moe.distributed.shards import Cut, Cuts, Shard, unwrap, whole_shape
from moe.distributed.split_module import SplitModule, check_uncast, divide
from moe.formats.registry import PLAIN, get_format
from moe.formats.weight import QuantizedWeight, Weight, as_projection, quantize
from moe.functional import gather_experts
from moe.nn import loaders, quantized_state
from moe.nn.quantized_state import SCALES, WEIGHTS

_GROUPED = "_moe_grouped"  # An attribute of the scales in a state dict that has been checked.
AS_SAVED = "first quantize() the layer as the saved one was, or use load_state_dict()"
loaders.register(
    loaders.Companions(WEIGHTS, SCALES, f"{AS_SAVED}. Load plain weights before quantize()", True),
    loaders.Companions(WEIGHTS, ("format",), AS_SAVED),
)


class ExpertWeights(SplitModule):
    """This rank's weights. Once quantised, `gate_up` and `down` are buffers of stored values."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    _quantized: tuple[QuantizedWeight, ...]
    _held: tuple[tuple[str, Tensor], ...]  # The buffers that `_quantized` wraps.
    _own: dict[str, weakref.ref[Tensor]]  # The same, but kept after a loader has swapped them.
    # The dtype and options that the weights were quantised with, if this layer did it.
    _recipe: tuple[torch.dtype, dict[str, Any]] | None = None
    # Whether the unsplit `down` has several scales a row. A tensor-parallel rank with a single one
    # cannot tell that from its own tensors. None stands for the format's default.
    _grouped: bool | None = None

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
        self._dtypes: dict[str, torch.dtype] = {}  # What each quantised buffer must stay.
        self._remember()
        for name, sizes in zip(WEIGHTS, self.shapes, strict=True):
            self.add_parameter(name, sizes, **factory)
            self.add_parameter(f"{name}_bias", sizes[:2] if bias else None, **factory)
        self.reset_parameters()

    @property
    def format(self) -> str | None:
        return self._format and quantized_state.FormatName(self._format)

    def weights(self) -> tuple[Weight, ...]:
        """This rank's `gate_up` and `down`, as `fused_experts` takes them."""
        if self._format is None:
            return self.gate_up, self.down
        buffers: Any = self._buffers
        dtypes = self._dtypes
        if self._held and all(buffers[n] is t and t.dtype == dtypes[n] for n, t in self._held):
            return self._quantized
        if torch.compiler.is_compiling():
            return self._wrap_buffers()
        # accelerate and functional_call swap buffers without telling the module.
        own = {name: reference() for name, reference in self._own.items()}
        if left := quantized_state.left_behind(buffers, own):
            raise ValueError(
                f"the layer's {left[0]} belongs to other weights than those given: {AS_SAVED}"
            )
        weights = self._wrap_buffers()
        if self._held and can_read(self.down):  # Only the first such call waits for this.
            self._check_scales(weights)
        self._held, self._quantized = (), ()  # The old buffers must not live on.
        return weights

    def set_weights(self, gate_up: Weight, down: Weight, *, grouped: bool | None = None) -> None:
        """Take this rank's weights, without copying them.

        Under tensor parallelism, `grouped=False` says that all ranks share one scale for each row
        of `down`. Otherwise checkpoints keep each rank's, if the format can have groups.
        """
        self._check_weights(gate_up, down)
        self._check_scales((gate_up, down))
        self._hold(gate_up, down)
        self._grouped = quantized_state.takes_groups(self._format) if grouped is None else grouped

    def _hold(self, gate_up: Weight, down: Weight) -> None:
        trained = [self._trains(name) for name in WEIGHTS]
        for name in (*WEIGHTS, *self._dtypes):
            if hasattr(self, name):
                delattr(self, name)
        self._format = gate_up.format if isinstance(gate_up, QuantizedWeight) else None
        self._dtypes, self._recipe = {}, None
        weights: Any = gate_up, down
        if self._format is None:
            for name, weight, trains in zip(WEIGHTS, weights, trained, strict=True):
                if not isinstance(weight, nn.Parameter):
                    weight = nn.Parameter(weight.detach(), trains)
                self.register_parameter(name, weight)
        else:
            for name, tensor in quantized_state.flatten(weights).items():
                self.register_buffer(name, tensor)
                self._dtypes[name] = tensor.dtype
        self._remember()

    def quantize(self, format: str, **options: Any) -> None:
        if self._format is None:
            self.check_not_under_fsdp("quantise the layer before fully_shard")
            if options.get("parts", 1) != 1 and self.parts == 1 and self.split.tp_size > 1:
                raise ValueError(
                    f"parts={options['parts']!r} scales gate and up apart, and {self.activation} "
                    "has no gate: leave it out"
                )
            recipe: Any = self.down.dtype, options
            plain = {name: getattr(self, name).detach() for name in WEIGHTS}
            self._hold(*(self._quantize(n, w, format, options) for n, w in plain.items()))
            self._recipe = recipe
        elif (source := get_format(format).source) and source.name == self._format:
            # A conversion goes weight by weight, so each rank can convert its own part.
            recipe = self._recipe
            self._hold(*(quantize(w, format, **options) for w in self._wrap_buffers()))
            self._recipe = recipe
        elif get_format(format).name != self._format or options:
            raise ValueError(
                f"the layer is already {self._format}: quantise the original weights to {format}"
            )

    def reset_parameters(self) -> None:
        """Quantised weights are drawn as plain ones, and then quantised as they were before."""
        if self._format is not None and not self.down.is_meta:
            dtype, options = recipe = self._recipe or quantized_state.recipe_of(
                self._wrap_buffers()[0]
            )
            weights = []
            for name, shape in zip(WEIGHTS, self.shapes, strict=True):
                self.draw(name, plain := self.down.new_empty(shape, dtype=dtype))
                weights.append(self._quantize(name, plain, self._format, options))
            self._make_room(weights)
            for name, tensor in quantized_state.flatten(weights).items():
                getattr(self, name).copy_(tensor)
            self._recipe = recipe
        super().reset_parameters()

    def cuts(self, name: str) -> Cuts:
        weight = "down" if name.startswith("down") else "gate_up"
        field, (by_expert, by_width) = name.removeprefix(weight), self._cuts(weight)
        if field in ("_input_scale", "format"):
            return ()
        whole = name == "down_bias" or field == "_global_scales"
        if field in ("_scales", "_zeros"):  # A scale that spans a dimension is not cut along it.
            quantized = self.weights()[WEIGHTS.index(weight)]
            whole = as_projection(quantized).block[by_width.dim - 1] == 0
            whole &= not (weight == "down" and self._has_groups(quantized.format))  # type: ignore[union-attr]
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

    def _has_groups(self, format: str) -> bool:
        if format == self._format and self._grouped is not None:
            return self._grouped
        return quantized_state.groups_by_default(format)

    def _cuts(self, weight: str) -> tuple[Cut, Cut]:
        tp, ep = self.split.tp[1:], self.split.ep[1:]
        return Cut(0, *ep), Cut(2, *tp) if weight == "down" else Cut(1, *tp, self.parts)

    def _quantize(
        self, name: str, weight: Tensor, format: str, options: dict[str, Any]
    ) -> QuantizedWeight:
        """Under tensor parallelism the whole weight is quantised, so the split changes no value."""
        _, cut = self._cuts(name)
        if "parts" in options and name == "down":
            options = options | {"parts": 1}
        if cut.ranks == 1:
            return quantize(weight, format, **options)
        whole = self.split.tp.join(weight, cut.dim, cut.parts)
        quantized = quantize(whole, format, **options)
        if name == "down":
            self._grouped = quantized.scales.shape[2] > 1
        return quantized.shard(*cut)

    def _check_weights(self, gate_up: Weight, down: Weight) -> None:
        for name, weight, shape in zip(WEIGHTS, (gate_up, down), self.shapes, strict=True):
            if as_projection(weight, what=name).values.dim() != 3 or tuple(weight.shape) != shape:
                raise ValueError(
                    f"{name} has shape {list(weight.shape)}: this rank's is {list(shape)}"
                )
        gather_experts(gate_up, down, self.activation)

    def _check_scales(self, weights: Sequence[Weight]) -> None:
        for name, weight in zip(WEIGHTS, weights, strict=True):
            if isinstance(weight, QuantizedWeight):
                weight.check_scales(name, self.split.ep_rank * self.count)

    def _wrap_buffers(self) -> tuple[QuantizedWeight, ...]:
        if self._format is None:
            return ()
        for name, dtype in self._dtypes.items():
            check_uncast(name, getattr(self, name), dtype)
        # Reading the name would make the host wait. The dtypes tell apart names of one length.
        if len(self._buffers["format"]) != len(self._format):  # type: ignore[arg-type]
            raise ValueError(
                f"the layer is {self._format}, and was given another format: {AS_SAVED}"
            )
        return tuple(quantized_state.wrap(self._buffers, name, self._format) for name in WEIGHTS)

    def _remember(self) -> None:
        """Write the format's buffer, and cache the `QuantizedWeight`s, which are slow to build."""
        old: Any = self._buffers.get("format")  # It keeps its place: torch pairs buffers by order.
        self._non_persistent_buffers_set.discard("format")
        if self._format is None:
            self._buffers.pop("format", None)
        else:  # ZeRO-3 saves nothing but parameters and buffers.
            new = quantized_state.encode(self._format, self.down.device)
            fits = old is not None and (old.shape, old.device) == (new.shape, new.device)
            self._buffers["format"] = old.copy_(new) if fits and not old.is_inference() else new
        self._quantized = self._wrap_buffers()
        self._held = tuple((name, getattr(self, name)) for name in self._dtypes)
        self._own = {name: weakref.ref(tensor) for name, tensor in self._held}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._remember()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """`functional_call` sets a tensor that the module lacks as an attribute, to no effect."""
        if (name in SCALES or name == "format") and name not in self._buffers:
            raise ValueError(f"the layer has no {name}, and would ignore it: {AS_SAVED}")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_held": (), "_quantized": (), "_own": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._remember()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._format is not None:  # A layer on the meta device still knows its format.
            destination[f"{prefix}format"] = quantized_state.encode(self._format, "cpu")

    def mark(self, name: str, tensor: Tensor) -> Tensor:
        if name == "down" and self._format is not None and self.split.tp_size > 1:
            tensor = quantized_state.keep_rows_apart(tensor, self._format)
        return super().mark(name, tensor)

    def _targets(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        targets = super()._targets(state, prefix)
        if not (weights := self._read_quantized(state, prefix)):
            return targets
        tensors = quantized_state.flatten(weights)
        if not self._has_room(weights):
            self.check_not_under_fsdp(f"quantise it to {weights[0].format} before fully_shard")
        tensors["format"] = quantized_state.encode(weights[0].format, "cpu")
        # This replaces the state's scales by the rank's own, which no longer show their groups.
        tensors["down_scales"] = tensors["down_scales"].detach()
        setattr(tensors["down_scales"], _GROUPED, self._brings_groups(state, prefix, weights[1]))
        state.update({prefix + name: tensor for name, tensor in tensors.items()})
        return {name: t for name, t in targets.items() if name not in self._dtypes} | tensors

    def _brings_groups(self, state: dict[str, Any], prefix: str, own: QuantizedWeight) -> bool:
        values, scales = state[f"{prefix}down"], state[f"{prefix}down_scales"]
        is_whole = not isinstance(values, Shard) and values.shape != own.values.shape
        if is_whole or scales.shape[2] > 1:
            return scales.shape[2] > 1
        return getattr(scales, _GROUPED, self._has_groups(own.format))

    def _adopt(self, state: dict[str, Any], prefix: str) -> None:
        if f"{prefix}format" in state and f"{prefix}down" in state:
            format = quantized_state.decode(state[f"{prefix}format"])
            self._make_room(
                [quantized_state.wrap(state, prefix + name, format) for name in WEIGHTS]
            )
            self._grouped = getattr(state[f"{prefix}down_scales"], _GROUPED, None)
        self._own = {}  # torch may load by swapping tensors, which must have no weak references.

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, *rest)
        self._remember()

    def _read_quantized(self, state: dict[str, Any], prefix: str) -> list[QuantizedWeight]:
        """This rank's part of the state dict's quantised weights, if it has any."""
        given = {n: state[prefix + n] for n in (*WEIGHTS, *SCALES, "format") if prefix + n in state}
        # `set_model_state_dict` fills the gaps in a state dict with the layer's own buffers.
        codes: Any = given.pop("format", None)
        named = codes is not None and codes is not self._buffers.get("format")
        format = quantized_state.decode(codes) if named else self._format
        values = [given[name] for name in WEIGHTS if name in given]
        plain = [getattr(t, "dtype", None) in (*PLAIN, torch.float64) for t in values]
        if format is None:
            if len(given) > len(values) or not all(plain):
                raise ValueError(
                    f"the state dict has quantised weights, and no {prefix}format: first "
                    "quantize() the layer as the saved one was, and load them with their scales"
                )
            return []
        if any(plain) and not named:
            raise ValueError(
                f"the layer is {format}, and the state dict's weights are not quantised: load them "
                "into a new layer, then call quantize()"
            )
        if not values and format == self._format and given.keys() <= self._dtypes.keys():
            return []
        for name in quantized_state.left_behind(given, self._buffers) if named else ():
            del given[name], state[prefix + name]
        weights = [self._own_part(given, prefix, name, format) for name in WEIGHTS]
        self._check_weights(*weights)
        if not named and not self._has_room(weights):
            raise ValueError(
                f"the state dict has no {prefix}format, and its tensors are unlike this {format} "
                "layer's: quantize() a new layer as the saved one was"
            )
        return weights

    def _own_part(
        self, given: dict[str, Any], prefix: str, name: str, format: str
    ) -> QuantizedWeight:
        key, cuts = prefix + name, self.cuts(name)
        if name not in given or f"{name}_scales" not in given:
            raise ValueError(
                f"the state dict is {format}, and lacks {key} or {key}_scales: load all of the "
                "experts' tensors in one call"
            )
        unwrap(given[name], cuts, key)
        local = {k: v.local if isinstance(v, Shard) else v for k, v in given.items()}
        local[name] = quantized_state.join_rows(local[name], format)
        weight = quantized_state.wrap(local, name, format)
        if weight.shape == whole_shape(self.shapes[WEIGHTS.index(name)], cuts):
            weight.check_scales(key)  # Checking the whole makes all ranks refuse it together.
            for cut in cuts:
                weight = weight.shard(*cut)
        else:
            weight.check_scales(key, self.split.ep_rank * self.count)
        return weight

    def _has_room(self, weights: Sequence[QuantizedWeight]) -> bool:
        """Whether the buffers have the format, shapes and dtypes of `weights`."""
        layout = {name: (t.shape, t.dtype) for name, t in quantized_state.flatten(weights).items()}
        held = {
            name: (t.shape, t.dtype) for name, t in self.stored().items() if name in self._dtypes
        }
        return weights[0].format == self._format and layout == held

    def _make_room(self, weights: Sequence[QuantizedWeight]) -> None:
        """Buffers that fit stay where they are, since a CUDA graph may hold their addresses."""
        if not self._has_room(weights):
            empty = partial(torch.empty_like, device=self.down.device)
            self._hold(*(weight.map(empty, with_input_scale=True) for weight in weights))

    def check_not_under_fsdp(self, remedy: str) -> None:
        if any(hasattr(parameter, "to_local") for parameter in self.parameters()):
            raise ValueError(f"FSDP holds the experts' weights in pieces: {remedy}")


def can_read(buffer: Tensor) -> bool:
    """Whether the host may read a buffer's values now: no transform or capture is under way."""
    if type(buffer) not in (Tensor, nn.Parameter) or torch_compat.operators_are_watched():
        return False
    return not (buffer.is_cuda and torch.cuda.is_current_stream_capturing())
