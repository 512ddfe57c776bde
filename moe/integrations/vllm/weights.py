"""A vLLM layer's parameters as our weights.

A conversion that keeps a tensor's size rewrites its bytes in place, so the parameter keeps the
checkpoint's shape and no second copy exists. Tensors that grow, such as zero points, get parameters
of their own. All have the experts first, so vLLM's reloads, its expert balancer and its sleep mode
treat them as any other weights.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from moe.formats.weight import QuantizedWeight, Weight
from moe.integrations.serving.layout import deinterleaved, interleaved
from moe.integrations.serving.packing import pack, unpack
from moe.integrations.serving.schemes import PROJECTIONS, Loaded, tensors_of, weight_from
from moe.integrations.vllm.kinds import Kind

SHRINKING = ("bf12", "fp7")  # These formats replace the checkpoint's tensors with smaller ones.
_EXPERTS_AT_ONCE = 8  # This bounds the scratch memory of a conversion.

Tensors = dict[str, Tensor]  # by the fields of `Loaded`, and "bias"


class _Place(NamedTuple):
    """The parameter that holds one of our tensors, and the dtype and shape to view it with."""

    parameter: str
    dtype: torch.dtype
    shape: tuple[int, ...]  # of one expert
    written: bool  # Otherwise it is the checkpoint's tensor, viewed.


class LayerWeights:
    """It keeps no tensor, because reloads and offloaders swap a layer's parameters."""

    def __init__(self, layer: Any, kind: Kind, format: str, deinterleave: bool) -> None:
        """`format` is the one that the kernels get. `convert` or `store` puts the tensors in it."""
        self.layer, self.kind, self.format = layer, kind, format
        self.deinterleaves = deinterleave
        # GPTQ's method has biases, all zero, even if the model has none.
        biases = [getattr(layer, f"{name}_bias", None) for name in PROJECTIONS]
        self.has_bias = all(it is not None for it in biases) and (
            layer.moe_config.has_bias or any(it.any() for it in biases if it is not None)
        )
        self._places = {name: self._find_places(name) for name in PROJECTIONS}

    @property
    def shrinks(self) -> bool:
        return self.format in SHRINKING

    @property
    def differs(self) -> bool:
        """Whether the parameters hold anything but the checkpoint's tensors."""
        return any(it.written for places in self._places.values() for it in places.values())

    def weight(self, projection: str) -> Weight:
        """Views of the parameters, so that vLLM's updates show."""
        tensors = self._ours(projection)
        tensors.pop("bias", None)
        if "input_scale" in self.kind.names:
            tensors["input_scale"] = getattr(self.layer, f"{projection}_input_scale").data
        return weight_from(tensors, self.format)

    def bias(self, projection: str) -> Tensor | None:
        return getattr(self.layer, f"{projection}_bias").data if self.has_bias else None

    def names(self, projection: str) -> dict[str, str]:
        """The checkpoint's parameters that have a row for each expert, by field."""
        names = {**self.kind.names, **({"bias": "bias"} if self.has_bias else {})}
        names.pop("input_scale", None)
        return {field: f"{projection}_{name}" for field, name in names.items()}

    def added_parameters(self) -> set[str]:
        """The names of the parameters that we add to the checkpoint's."""
        ours = {it.parameter for places in self._places.values() for it in places.values()}
        return ours - {name for it in PROJECTIONS for name in self.names(it).values()}

    def convert(self) -> None:
        """Bring freshly loaded parameters into our layout."""
        if self.shrinks:
            self.store(*(pack(self.as_loaded(it), self.format) for it in PROJECTIONS))
            return
        for projection in PROJECTIONS:
            count = len(self._loaded(projection, slice(None))["values"])
            for place in self._places[projection].values():
                if getattr(self.layer, place.parameter, None) is None:
                    device = self.layer.w2_weight.device
                    room = torch.empty(count, *place.shape, dtype=place.dtype, device=device)
                    replace_parameter(self.layer, place.parameter, room)
            for first in range(0, count if self.differs else 0, _EXPERTS_AT_ONCE):
                experts = slice(first, first + _EXPERTS_AT_ONCE)
                self.write(projection, experts, self._loaded(projection, experts))

    def as_loaded(self, projection: str) -> Weight:
        """The weights of a layer that `convert` has not yet shrunk."""
        return self._weight_of(self._loaded(projection, slice(None)))

    def store(self, *packed: Any) -> None:
        """Put both packed projections in the place of the checkpoint's, which frees those."""
        for places, weight in zip(self._places.values(), packed, strict=True):
            values = getattr(self.layer, name := places["values"].parameter)
            if hasattr(values, "_ckpt"):  # A direct reload needs the checkpoint's storage.
                replace_parameter(self.layer, name, weight.values)
            else:
                values.data = weight.values  # `replace_parameter` would keep the larger storage.
            replace_parameter(self.layer, places["scales"].parameter, weight.scales)

    def write(self, projection: str, experts: slice, loaded: Tensors) -> None:
        """Set some experts from tensors in the checkpoint's layout."""
        converted, ours = self._converted(projection, loaded), self._ours(projection)
        for field, place in self._places[projection].items():
            if place.written:  # `copy_` is not used, since vLLM replaces it during a sparse patch.
                ours[field][experts] = converted[field]

    def read(self, projection: str, experts: slice) -> Tensors:
        """Some experts in the checkpoint's layout. What we did not rewrite is only viewed."""
        loaded = self._loaded(projection, experts)
        ours = {field: it[experts] for field, it in self._ours(projection).items()}
        if self.shrinks:
            packed = QuantizedWeight(ours["values"], ours["scales"], self.format)
            return loaded | tensors_of(unpack(packed))
        names, places = self.names(projection), self._places[projection]
        rewritten = [it for it in ours if places[it].written and places[it].parameter == names[it]]
        if self._deinterleaves(projection):
            ours |= {field: interleaved(ours[field]) for field in rewritten}
        restored = self.kind.scheme.restore(Loaded(ours["values"], ours.get("scales")))
        ours |= {"values": restored.values, "scales": restored.scales}
        return loaded | {
            field: ours[field].view(loaded[field].dtype).view(loaded[field].shape)
            for field in rewritten
        }

    def _deinterleaves(self, projection: str) -> bool:
        return self.deinterleaves and projection == "w13"

    def _loaded(self, projection: str, experts: slice) -> Tensors:
        names = self.names(projection)
        return {field: getattr(self.layer, name).data[experts] for field, name in names.items()}

    def _ours(self, projection: str) -> Tensors:
        tensors = {}
        for field, place in self._places[projection].items():
            data = getattr(self.layer, place.parameter).data
            tensors[field] = (
                data if self.shrinks else data.view(place.dtype).view(len(data), *place.shape)
            )
        return tensors

    def _weight_of(self, loaded: Tensors) -> Weight:
        return self.kind.scheme.convert(Loaded(**{k: v for k, v in loaded.items() if k != "bias"}))

    def _converted(self, projection: str, loaded: Tensors) -> Tensors:
        weight = self._weight_of(loaded)
        tensors = tensors_of(pack(weight, self.format) if self.shrinks else weight)
        if self.has_bias:
            tensors["bias"] = loaded["bias"]
        if not self._deinterleaves(projection):
            return tensors
        # Interleaved rows come as one matrix, which has one global scale.
        return {
            field: it[:, :1].clone() if field == "global_scales" else deinterleaved(it)
            for field, it in tensors.items()
        }

    def _find_places(self, projection: str) -> dict[str, _Place]:
        """Converting one expert shows which tensors change, and their shapes."""
        names = self.names(projection)
        if self.shrinks:
            scales = names.get("scales", f"{projection}_weight_scale")
            parameters = {"values": names["values"], "scales": scales}
            return {field: _Place(it, torch.uint8, (), True) for field, it in parameters.items()}
        loaded, places = self._loaded(projection, slice(1)), {}
        for field, ours in self._converted(projection, loaded).items():
            theirs = loaded[field]
            written = ours.data_ptr() != theirs.data_ptr()
            # `Scheme.restore` has no inverse for the other fields, so their sources are kept.
            fits = field in ("values", "scales", "bias") and ours.nbytes == theirs.nbytes
            name = names[field] if fits or not written else f"{projection}_moe_{field}"
            places[field] = _Place(name, ours.dtype, tuple(ours.shape[1:]), written)
        return places
