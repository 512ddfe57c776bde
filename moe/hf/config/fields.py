"""The fields of a config that describe one decoder layer."""

from collections.abc import Mapping
from typing import Any

from moe.hf.config.families import FAMILIES, Family

_NESTS = ("thinker_config", "text_config", "llm_config", "language_config")
_REQUIRED: Any = object()


class Fields:
    """Reads a keyword from whichever of its usual fields the config has."""

    def __init__(self, config: Mapping[str, Any], layer: int | None) -> None:
        fields = text_fields(config)
        self.model_type = str(fields.get("model_type", "this model"))
        self.family = FAMILIES.get(self.model_type, Family())
        self.values = {**self.family.defaults, **fields}
        self.layer = layer
        if layer is not None:
            self._check_layer(layer)

    def has(self, *names: str) -> bool:
        return any(name in self.values for name in names)

    def get(self, keyword: str, *names: str, default: Any = _REQUIRED) -> Any:
        """The value on which the fields `names` agree. Errors suggest overriding `keyword`."""
        found = {name: self._of_layer(keyword, name) for name in names if name in self.values}
        if not found and default is _REQUIRED:
            raise ValueError(
                f"the config of {self.model_type} has no {' or '.join(names)}: if it is a "
                f"Mixture-of-Experts model, pass {keyword}="
            )
        first = next(iter(found.values()), default)
        if any(value != first for value in found.values()):
            both = " and ".join(f"{name}={value!r}" for name, value in found.items())
            raise ValueError(f"the config has {both}: pass {keyword}= to say which holds")
        return first

    def count(self, keyword: str, *names: str, default: Any = _REQUIRED) -> int:
        value = self.get(keyword, *names, default=default)
        if value is False and default is not _REQUIRED:  # Hunyuan writes `false` for "none".
            return default
        if type(value) is not int or value < (default is _REQUIRED):
            name = next(name for name in names if name in self.values)
            raise ValueError(f"the config has {name}={value!r}, which is no size: pass {keyword}=")
        return value

    def _of_layer(self, keyword: str, name: str) -> Any:
        value = self.values[name]
        if not isinstance(value, list | tuple):
            return value
        if self.layer is not None and self.layer < len(value):
            return value[self.layer]
        distinct = {entry for index, entry in enumerate(value) if self._is_sparse(index)}
        if len(distinct) != 1:
            raise ValueError(
                f"the config's {name} differs by layer ({sorted(distinct, key=str)}): pass layer= "
                f"or {keyword}="
            )
        return distinct.pop()

    def _check_layer(self, layer: int) -> None:
        if type(layer) is not int or layer < 0:
            raise ValueError(f"layer={layer!r}: pass a decoder layer's index, counted from 0")
        count = len(self._kinds()) or self.values.get("num_hidden_layers")
        if not isinstance(count, int):
            count = layer + 64
        count += self.values.get("num_nextn_predict_layers", 0)
        if layer >= count or not self._is_sparse(layer):
            sparse = [index for index in range(count) if self._is_sparse(index)]
            shown = sparse if len(sparse) < 6 else [*sparse[:3], "...", sparse[-1]]
            raise ValueError(
                f"layer={layer} of {self.model_type} has no experts: the MoE layers are "
                f"{', '.join(map(str, shown)) or 'none'}"
            )

    def _kinds(self) -> list[str]:
        """Each layer's kind, if the config lists them."""
        kinds = self.values.get("mlp_layer_types") or self.values.get("hybrid_override_pattern")
        blocks = self.values.get("layers_block_type", ())
        return list(kinds or (blocks if "moe" in blocks else ()))

    def _is_sparse(self, layer: int) -> bool:
        get, kinds = self.values.get, self._kinds()
        if layer < len(kinds):
            return kinds[layer] in ("E", "moe", "sparse")
        if self.has("moe_layers"):
            return layer in self.values["moe_layers"]
        first = max(get(name, 0) for name in ("first_k_dense_replace", "moe_layer_num_skipped"))
        step = get("decoder_sparse_step") or get("interleave_moe_layer_step") or 1
        frequency = get("moe_layer_freq") or 1
        if isinstance(frequency, list):
            return layer < len(frequency) and bool(frequency[layer])
        return (
            layer >= first
            and (layer + 1) % step == 0
            and layer % frequency == 0
            and layer not in get("mlp_only_layers", ())
        )


def text_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's fields, which a multimodal config nests. A null counts as absent."""
    fields = {name: value for name, value in config.items() if value is not None}
    for nest in _NESTS:
        if isinstance(fields.get(nest), Mapping):
            outer = ("model_type", "quantization_config", "dtype", "torch_dtype")
            inherited = {name: fields[name] for name in outer if name in fields}
            return inherited | text_fields(fields[nest])
    return fields
