"""A layer's experts as the kernels read them, kept in step with the parameters that SGLang loads.

Where a parameter already has the kernels' layout, they read it in place. Where it has not, the
converted tensor becomes a parameter of another name, and the loaded one is emptied. So code that
reads `w13_weight` finds the checkpoint's layout or nothing, and never packed weights.

An update refills the emptied parameters of one layer at a time, since the KV cache leaves no room
for all. The converted tensors keep their addresses, which CUDA graphs hold.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter

from moe.formats.scale_checks import shared_input_scale
from moe.formats.weight import QuantizedWeight, Weight
from moe.integrations.serving import layout
from moe.integrations.serving.packing import (
    error_refusal,
    harmed_by_update,
    pack,
    pack_layer,
    unpack,
)
from moe.integrations.serving.schemes import PROJECTIONS, Loaded, tensors_of, weight_from
from moe.integrations.sglang.limits import say
from moe.integrations.sglang.stored import Stored


class Weights:
    _refilled: ClassVar["Weights | None"] = None
    _lock = threading.Lock()  # Some models call their loaders from a pool of threads.

    def __init__(self, layer: Any, stored: Stored, format: str, interleaved: bool) -> None:
        self.format = format
        self.arguments: dict[str, Any] = {}  # These go to `fused_experts`.
        self._layer, self._stored, self._interleaved = layer, stored, interleaved
        self._copies: dict[tuple[str, str], Tensor] = {}  # The keys are (projection, field).
        self._emptied: dict[tuple[str, str], Parameter] = {}

    def guard(self, load: Callable[..., None]) -> Callable[..., None]:
        """Wrap SGLang's weight loader, so that it finds the parameters as it created them."""

        @functools.wraps(load)
        def guarded(*arguments: Any, **keywords: Any) -> None:
            if not self._emptied:
                return load(*arguments, **keywords)
            with self._lock:
                self._refill()
                return load(*arguments, **keywords)

        return guarded

    def convert_first_load(self, check_scales: bool) -> str | None:
        """Returns the reason if the weights do not suit `format`, and so keep their own."""
        loaded = {name: self._read(projection) for projection, name in PROJECTIONS.items()}
        for name, weight in loaded.items():
            if check_scales and isinstance(weight, QuantizedWeight):
                weight.check_scales(f"this rank's {self._layer.layer_name}.{name}")
        *weights, declined = pack_layer(loaded["gate_up"], loaded["down"], self.format)
        if declined:
            self.format = self._stored.scheme.format
        for (projection, name), weight in zip(PROJECTIONS.items(), weights, strict=True):
            tensors = self._tensors(projection, weight)
            for field, tensor in tensors.items():
                tensors[field] = self._keep(projection, field, tensor)
            self.arguments[f"{name}_bias"] = tensors.pop("bias", None)
            self.arguments[name] = weight_from(tensors, self.format)
        if self._emptied:
            self._layer._direct_weight_update_error = (
                "moe holds these experts in another layout than the checkpoint's: update them "
                'without load_format="direct"'
            )
        self._empty()
        return declined

    def convert_update(self) -> None:
        if self._emptied and Weights._refilled is not self:
            return  # Nothing was loaded, or it was converted when another layer's turn came.
        try:
            for projection in PROJECTIONS:
                weight = pack(loaded := self._read(projection), self.format)
                if reason := error_refusal(loaded, weight):
                    say(harmed_by_update(self._layer.layer_name, reason))
                for field, tensor in self._tensors(projection, weight).items():
                    if (copy := self._copies.get((projection, field))) is not None:
                        copy.copy_(tensor)
        finally:  # Weights that cannot be packed must not stop SGLang from loading the old ones.
            self._empty()

    def _parameter(self, projection: str, field: str) -> Any:
        name = getattr(self._stored, field)
        return None if name is None else getattr(self._layer, f"{projection}_{name}")

    def _read(self, projection: str) -> Weight:
        if not self.arguments:
            # A copy that landed in a larger freed block would keep all of it from the KV cache.
            torch.cuda.empty_cache()
        tensors = {}
        for field in Loaded._fields:
            if (parameter := self._parameter(projection, field)) is not None:
                tensors[field] = self._reordered(projection, parameter.data)
        if "input_scale" in tensors:
            tensors["input_scale"] = shared_input_scale(tensors["input_scale"])
        return self._stored.scheme.convert(Loaded(**tensors))

    def _reordered(self, projection: str, tensor: Tensor) -> Tensor:
        if self._stored.transposed:
            return tensor.mT.contiguous()
        return layout.deinterleaved(tensor) if self._interleaved and projection == "w13" else tensor

    def _tensors(self, projection: str, weight: Weight) -> dict[str, Tensor]:
        tensors = tensors_of(weight)
        bias = getattr(self._layer, f"{projection}_weight_bias", None)
        if self._layer.with_bias and bias is not None:
            tensors["bias"] = self._reordered(projection, bias.data)
        return tensors

    def _keep(self, projection: str, field: str, tensor: Tensor) -> Tensor:
        """A copy becomes a parameter, so that the expert balancer moves it with the others."""
        address = tensor.untyped_storage().data_ptr()
        if any(it.untyped_storage().data_ptr() == address for it in self._layer.parameters()):
            return tensor
        name = f"moe_{PROJECTIONS[projection]}_{field}"
        self._layer.register_parameter(name, Parameter(tensor, requires_grad=False))
        self._copies[projection, field] = tensor
        if (
            field in ("values", "scales")
            and (loaded := self._parameter(projection, field)) is not None
        ):
            self._emptied[projection, field] = loaded
        return tensor

    def _empty(self) -> None:
        for parameter in self._emptied.values():
            parameter.data = parameter.data.new_empty(len(parameter), 0)
        if Weights._refilled is self:
            Weights._refilled = None

    def _refill(self) -> None:
        if Weights._refilled is self:
            return
        if Weights._refilled is not None:
            Weights._refilled.convert_update()
        for projection in {projection for projection, _ in self._emptied}:
            restored = self._restored(projection)
            for field in ("values", "scales"):
                if (parameter := self._emptied.get((projection, field))) is not None:
                    parameter.data = self._as_loaded(
                        projection, getattr(restored, field), parameter
                    )
        Weights._refilled = self

    def _restored(self, projection: str) -> Loaded:
        """The weights in use, in the scheme's layout, since an update may bring only some."""
        weight = self.arguments[PROJECTIONS[projection]]
        if isinstance(weight, Tensor):
            return Loaded(weight)
        if self._stored.scales is None:
            # After `resume_memory_occupation` the bytes are arbitrary, and packing refuses NaN.
            return Loaded(weight.dequantize(self._layer.params_dtype).nan_to_num_())
        if self.format == "fp7":
            weight = unpack(weight)
        return self._stored.scheme.restore(Loaded(weight.values, weight.scales))

    def _as_loaded(self, projection: str, tensor: Tensor, like: Tensor) -> Tensor:
        tensor = tensor.view(like.dtype)
        if self._stored.transposed:
            return tensor.mT.contiguous()
        return layout.interleaved(tensor) if self._interleaved and projection == "w13" else tensor
