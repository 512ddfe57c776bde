"""The fields of a config that describe one decoder layer, each checked for its type."""

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from moe.hf.config.families import Family, find_family
from moe.hf.config.schedule import MAX_LAYERS, ORDINARY, LayerSchedule

MAX_SIZE = 2**20
_MAX_NESTING = 8
_NESTS = ("thinker_config", "text_config", "llm_config", "language_config")
_INHERITED = ("model_type", "quantization_config", "expert_dtype", "dtype", "torch_dtype")
_REQUIRED: Any = object()


class Fields:
    """Reads a keyword from whichever of its usual fields the config has.

    Errors name the field, and suggest overriding the `keyword`.
    """

    def __init__(self, config: Mapping[str, Any], layer: int | None) -> None:
        self.values = text_fields(config)
        self.model_type = self.values.get("model_type", "this model")
        if not isinstance(self.model_type, str) or not self.model_type.isprintable():
            shown = reprlib.repr(self.model_type)
            raise ValueError(f"the config has model_type={shown}: make it a name")
        family = find_family(self.model_type, self.values.get("architectures"))
        self.listed, self.family = family is not None, family or Family()
        # A config with no model_type describes no model's code, so the usual values hold for it.
        self.foreign = not self.listed and "model_type" in self.values
        self.schedule = LayerSchedule({**self.family.defaults, **self.values})
        self.layer = layer
        if layer is not None:
            self.schedule.check(layer, self.model_type)
        self._by_layer = _read_per_layer(self.values.pop("per_layer_config", {}))

    def everything(self) -> dict[str, Any]:
        """Every field that the config gives, to any layer."""
        some = {name: next(iter(values.values())) for name, values in self._by_layer.items()}
        return some | self.values

    def has(self, *names: str) -> bool:
        return any(self.gives(name) or name in self.family.defaults for name in names)

    def gives(self, name: str) -> bool:
        """Whether the config itself has the field, and not only its family's defaults."""
        return name in self.values or name in self._by_layer

    def count(self, keyword: str, *names: str, default: Any = _REQUIRED) -> int:
        least = int(default is _REQUIRED)

        def fits(value: Any) -> bool:  # Hunyuan writes `false` for "none".
            return (type(value) is int and least <= value <= MAX_SIZE) or (
                value is False and not least
            )

        kind = f"a whole number from {least} to {MAX_SIZE}"
        return int(self._get(keyword, names, default, fits, kind))

    def flag(self, keyword: str, *names: str, default: bool = False) -> bool:
        def fits(value: Any) -> bool:
            return isinstance(value, int) and value in (0, 1)

        return bool(self._get(keyword, names, default, fits, "true or false"))

    def number(self, keyword: str, *names: str, default: float = 0.0) -> float:
        def fits(value: Any) -> bool:
            if value is False:  # Hunyuan again
                return self.model_type.startswith("hunyuan")
            return type(value) in (int, float) and (0 <= value < 1e38 or value == math.inf)

        value = self._get(keyword, names, default, fits, "a number, at least 0")
        return default if value is False else float(value)

    def text(self, keyword: str, *names: str, default: str = "") -> str:
        return self._get(keyword, names, default, lambda v: isinstance(v, str), "a name").lower()

    def _get(
        self,
        keyword: str,
        names: tuple[str, ...],
        default: Any,
        fits: Callable[[Any], bool],
        kind: str,
    ) -> Any:
        """The value on which the fields `names` agree."""
        found = {}
        for name in filter(self.gives, names):
            values = self._of_layers(keyword, name)
            for value in values:
                if value is not None and not fits(value):
                    raise ValueError(
                        f"the config has {name}={reprlib.repr(value)}, which is not {kind}: "
                        f"correct it, or pass {keyword}="
                    )
            if len(distinct := {value or None for value in values}) > 1:
                raise ValueError(
                    f"the config's {name} differs by layer "
                    f"({reprlib.repr(sorted(distinct, key=str))}): pass layer= or {keyword}="
                )
            if values and values[0] is not None:
                found[name] = values[0]
        if len(set(found.values())) > 1:
            both = " and ".join(f"{name}={reprlib.repr(value)}" for name, value in found.items())
            raise ValueError(f"the config has {both}: pass {keyword}= to say which holds")
        usual = (self.family.defaults[name] for name in names if name in self.family.defaults)
        if (value := next(iter(found.values()), next(usual, default))) is _REQUIRED:
            raise ValueError(
                f"the config of {self.model_type} has no {' or '.join(names[:3])}: if it is a "
                f"Mixture-of-Experts model, pass {keyword}="
            )
        return value

    def _of_layers(self, keyword: str, name: str) -> list[Any]:
        """The field's value in the chosen layer; if none is chosen, in each MoE layer."""
        value, changes = self.values.get(name), self._by_layer.get(name, {})
        listed = isinstance(value, list | tuple)
        if not listed and not changes:
            return [value]
        count = len(value) if listed else self.schedule.count or max(changes) + 2  # type: ignore[arg-type]
        if count > MAX_LAYERS + 1:
            raise ValueError(f"the config's {name} lists over {MAX_LAYERS} layers: pass {keyword}=")
        if self.layer is not None and (self.layer < count or not listed):
            layers = [self.layer]
        else:
            layers = [index for index in range(count) if self.schedule.kind(index) == ORDINARY]
        return [changes.get(n, value[n] if listed else value) for n in layers]  # type: ignore[index]


def text_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's fields, which a multimodal config nests. A null counts as absent."""
    inherited: dict[str, Any] = {}
    for _ in range(_MAX_NESTING):
        fields = inherited | {str(name): v for name, v in config.items() if v is not None}
        nest = next((name for name in _NESTS if name in fields), None)
        if nest is None:
            return fields
        inherited, config = {n: fields[n] for n in _INHERITED if n in fields}, fields[nest]
        if hasattr(config, "to_dict"):
            config = config.to_dict()
        if not isinstance(config, Mapping):
            raise ValueError(f"the config has {nest}={reprlib.repr(config)}: make it an object")
    raise ValueError(f"the config nests over {_MAX_NESTING} models: pass the innermost one's")


def _read_per_layer(changes: Any) -> dict[str, dict[int, Any]]:
    """transformers' {layer: {field: value}} -> {field: {layer: value}}."""
    by_field: dict[str, dict[int, Any]] = {}
    try:
        for layer, fields in changes.items():
            if not 0 <= int(layer) < MAX_LAYERS:
                raise ValueError(layer)
            for name, value in fields.items():
                by_field.setdefault(str(name), {})[int(layer)] = value
    except (AttributeError, TypeError, ValueError):
        raise ValueError(
            f"the config has per_layer_config={reprlib.repr(changes)}: make it an object of "
            "fields for each layer's index"
        ) from None
    return by_field
