"""Which decoder layers have experts."""

import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

MAX_LAYERS = 10_000
ORDINARY = "moe"

_FIRST = ("first_k_dense_replace", "moe_layer_num_skipped", "num_dense_layers", "num_dense_blocks")
_STEPS = ("decoder_sparse_step", "interleave_moe_layer_step")
_KINDS = ("mlp_layer_types", "hybrid_override_pattern", "layers_block_type")
_CHOSEN = ("moe_layers", "moe_layers_enum")
FIELDS = (
    *(*_FIRST, *_STEPS, *_KINDS, *_CHOSEN, "mlp_only_layers", "moe_layer_freq"),
    *("expert_layer_period", "expert_layer_offset", "num_hash_layers"),
)


class LayerSchedule:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._kinds = self._read_kinds()
        self._chosen = next((set(self._numbers(name)) for name in _CHOSEN if name in values), None)
        self._dense = set(self._numbers("mlp_only_layers"))
        self._first = max(map(self._number, _FIRST))
        self._step = max(1, *map(self._number, _STEPS))
        self._hashed = self._number("num_hash_layers")
        self._offset = self._number("expert_layer_offset")
        listed = isinstance(values.get("moe_layer_freq"), list | tuple)
        self._marks = self._numbers("moe_layer_freq") if listed else None
        frequency = 0 if listed else self._number("moe_layer_freq")
        self._period = frequency or self._number("expert_layer_period") or 1
        # With the layers that predict further tokens; 0 if the config does not say.
        self.count = len(self._kinds) or self._number("num_hidden_layers")
        self.count += self._number("num_nextn_predict_layers") if self.count else 0

    def kind(self, layer: int) -> str | None:
        """`ORDINARY`, another kind of block such as "hash_moe", or None if it has no experts."""
        if layer < len(self._kinds):
            kind = self._kinds[layer]
            if kind in ("E", "moe", "sparse"):
                return ORDINARY
            return kind if "moe" in kind or "sparse" in kind else None
        if not self._is_sparse(layer):
            return None
        return "hash_moe" if layer < self._hashed and not self._kinds else ORDINARY

    def check(self, layer: int, model_type: str) -> None:
        if type(layer) is not int or not 0 <= layer < MAX_LAYERS:
            raise ValueError(
                f"layer={reprlib.repr(layer)}: pass a decoder layer's index, counted from 0"
            )
        count = self.count or layer + 64
        if layer >= count or self.kind(layer) is None:
            raise ValueError(
                f"layer={layer} of {model_type} has no experts: the MoE layers are "
                f"{self.ordinary_layers(count)}"
            )

    def ordinary_layers(self, count: int) -> str:
        found = [index for index in range(count) if self.kind(index) == ORDINARY]
        shown = found if len(found) < 6 else [*found[:3], "...", found[-1]]
        return ", ".join(map(str, shown)) or "none"

    def _is_sparse(self, layer: int) -> bool:
        if self._chosen is not None:
            return layer in self._chosen
        if self._marks is not None:
            return layer < len(self._marks) and bool(self._marks[layer])
        return (
            layer >= self._first
            and (layer + 1) % self._step == 0
            and layer % self._period == self._offset
            and layer not in self._dense
        )

    def _read_kinds(self) -> list[str]:
        for name in _KINDS:
            kinds = self._values.get(name, ())
            pattern = isinstance(kinds, str) and name == "hybrid_override_pattern"
            if not (pattern or isinstance(kinds, list | tuple)) or len(kinds) > MAX_LAYERS:
                self._refuse(name, f"a list of at most {MAX_LAYERS} layers' kinds")
            if not all(isinstance(kind, str) for kind in kinds):
                self._refuse(name, "a list of names")
            if kinds and (name != "layers_block_type" or "moe" in kinds):
                return list(kinds)
        return []

    def _number(self, name: str) -> int:
        value = self._values.get(name, 0)
        if type(value) is not int or not 0 <= value <= MAX_LAYERS:
            self._refuse(name, f"a whole number from 0 to {MAX_LAYERS}")
        return value

    def _numbers(self, name: str) -> list[int]:
        value = self._values.get(name, ())
        if name == "moe_layers_enum":  # Step writes "3,4,5".
            entries = value.split(",") if isinstance(value, str) else value
            try:
                value = [int(entry) for entry in entries if str(entry).strip()]
            except (TypeError, ValueError, OverflowError):
                self._refuse(name, "a list of whole numbers")
        if not isinstance(value, list | tuple) or not all(isinstance(n, int) for n in value):
            self._refuse(name, "a list of whole numbers")
        return list(value)

    def _refuse(self, name: str, kind: str) -> NoReturn:
        raise ValueError(
            f"the config has {name}={reprlib.repr(self._values[name])}: make it {kind}"
        )
