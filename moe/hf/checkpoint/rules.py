"""Which of a `quantization_config`'s settings hold for one matrix, by its checkpoint's name."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from moe.hf.checkpoint.settings import Settings, names, pattern, refuse, section, sections
from moe.hf.config.fields import text_fields
from moe.hf.source import Source, read_model_json

ROUTED = re.compile(r"\bexperts\b")
_EXCEPTIONS = (
    *("ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules", "exclude"),
    "llm_int8_skip_modules",
)


def read_quantization(config: Settings, source: Source | None = None) -> Settings:
    """A model's quantisation settings; empty if it has none.

    ModelOpt may keep them in a file of their own, which is looked for in `source`.
    """
    fields = text_fields(config)
    settings = section(fields, "quantization_config") or section(fields, "compression_config")
    lacks_layers = _algorithm(settings) == "MIXED_PRECISION" and "quantized_layers" not in settings
    if source and (not settings or lacks_layers) and (path := source.find("hf_quant_config.json")):
        settings = {"quant_method": "modelopt", **settings, **read_model_json(path)}
    if not settings:
        return {}
    settings = {**settings, **section(settings, "quantization")}
    method = str(settings.get("quant_method", "modelopt" if "quant_algo" in settings else None))
    settings["quant_method"] = "modelopt" if method.startswith("modelopt") else method.lower()
    settings["quant_algo"] = _algorithm(settings)
    if "expert_dtype" in fields:
        settings["expert_dtype"] = fields["expert_dtype"]
    return settings


class Rules:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.method = settings, settings["quant_method"]
        if settings.get("transform_config"):  # It also changes the matrices that stay floats.
            refuse(f"{self.method} with a transform_config")
        self._exceptions = [name for key in _EXCEPTIONS for name in names(settings, key)]
        self._layers = sections(settings, "quantized_layers")
        self._extras = sections(settings, "extra_config")
        self._groups = list(sections(settings, "config_groups").values())
        self._targets: dict[str, Settings] = {}
        for group in self._groups:
            for target in names(group, "targets"):
                self._targets.setdefault(target, group)
        # As compressed-tensors ranks them.
        self._patterns = sorted(target for target in self._targets if target.startswith("re:"))

    def leaves_out(self, module: str) -> bool:
        """Whether a list of exceptions names it, in any of the ways that quantisers match them."""
        return any(
            pattern(name[3:]).match(module)
            if name.startswith("re:")
            else name in module or fnmatchcase(module, name + "*")
            for name in self._exceptions
        )

    def named_modules(self) -> list[str]:
        """The modules that have a rule under their own name."""
        return [*self._layers, *(name for name in self._targets if not name.startswith("re:"))]

    def of(self, module: str, packed: bool) -> Settings | None:
        """The module's own settings, or None if no rule covers it.

        `packed` says that its tensors are quantised.
        """
        if self.method == "compressed-tensors":
            return self._of_group(module, packed)
        if self.method == "gptq":
            return self._of_gptq(module)
        if layer := _nearest(self._layers, module):
            return {**layer, "quant_method": "modelopt", "quant_algo": _algorithm(layer)}
        if self.method == "modelopt":
            return None if self.settings["quant_algo"] == "MIXED_PRECISION" else self.settings
        if not ROUTED.search(module):
            return {**self.settings, "expert_dtype": None}
        if not self._layers and (algorithm := self.settings.get("moe_quant_algo")):
            return {"quant_method": "modelopt", "quant_algo": str(algorithm).upper()}
        return self.settings

    def _of_group(self, module: str, packed: bool) -> Settings | None:
        matching = (self._targets[t] for t in self._patterns if pattern(t[3:]).match(module))
        group = _nearest(self._targets, module) or next(matching, self._targets.get("Linear"))
        if group is None and packed and len(self._groups) == 1:
            group = self._groups[0]  # It names a class, or a module as transformers renames it.
        if group is None:
            return None
        return {
            **self.settings,
            **group,
            "format": group.get("format") or self.settings.get("format"),
        }

    def _of_gptq(self, module: str) -> Settings | None:
        """GPTQModel's first matching rule holds, and AutoRound's is under the module's name."""
        dynamic = section(self.settings, "dynamic")
        for rule in dynamic:
            if pattern(str(rule).removeprefix("-:").removeprefix("+:")).match(module):
                left_out = str(rule).startswith("-:")
                return None if left_out else {**self.settings, **section(dynamic, rule)}
        extra = _nearest(self._extras, module) or {}
        return None if extra.get("bits") in (16, 32) else {**self.settings, **extra}


def _algorithm(settings: Settings) -> str:
    return str(settings.get("quant_algo")).upper()


def _nearest(rules: dict[str, Settings], module: str) -> Settings | None:
    return next((rules[name] for name in _itself_and_parents(module) if name in rules), None)


def _itself_and_parents(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]
