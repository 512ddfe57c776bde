"""PEFT's `adapter_config.json`: what it says of an adapter, and the fields that are refused."""

import importlib.metadata
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

NAME = "adapter_config.json"
# The release whose layout is written where PEFT is not installed.
_NEWEST_PEFT = "0.22.0"
_UNSLOTH = "unsloth_fused_expert_lora"
_READ = (
    *("peft_type", "peft_version", "init_lora_weights", "target_parameters", "use_rslora"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "lora_B_layout", _UNSLOTH),
)
# These describe the training, or choose modules, which the tensors' names tell as well.
_WITHOUT_EFFECT = (
    *("task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "fan_in_fan_out"),
    *("lora_dropout", "megatron_config", "megatron_core", "runtime_config", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    "velora_config",
)
# The other initialisations, such as PiSSA, change the base weights.
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "nora")
_B_LAYOUTS = ("rank_major", "grouped_by_expert")

Release = tuple[int, int, int]


class AdapterConfig:
    """The fields of a config that describes plain LoRA."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        _check_fields(fields)
        self._fields = fields
        self._ranks = _Patterns(fields, "rank_pattern", "r")
        self._alphas = _Patterns(fields, "alpha_pattern", "lora_alpha")
        targets = fields.get("target_parameters") or []
        if not isinstance(targets, list) or not all(isinstance(one, str) for one in targets):
            raise ValueError(f"{NAME} has target_parameters={targets!r}: it must list names")
        self._targets = set(targets)

    def rank(self, path: str) -> float:
        return self._ranks.find(path)

    def scale(self, path: str) -> float:
        rank = self.rank(path)
        divisor = math.sqrt(rank) if self._fields.get("use_rslora") else rank
        return self._alphas.find(path) / divisor

    def targets(self, parameter: str) -> bool:
        parts = parameter.split(".")
        return any(".".join(parts[start:]) in self._targets for start in range(len(parts)))

    def groups_b_by_expert(self, weight: str) -> bool:
        """Whether B's columns are [E, r], as Unsloth once packed them. PEFT's are [r, E]."""
        fields = self._fields
        record = fields.get(_UNSLOTH) or _entry(fields.get("auto_mapping"), _UNSLOTH)
        places = _entry(_entry(record, "parameters"), weight), record, fields
        layout = next(filter(None, (_entry(one, "lora_B_layout") for one in places)), "rank_major")
        a_layout = _entry(record, "lora_A_layout") or "grouped_by_expert"
        if layout not in _B_LAYOUTS or a_layout != "grouped_by_expert":
            raise ValueError(
                f"{NAME} has lora_A_layout={a_layout!r} and lora_B_layout={layout!r}, which this "
                "release cannot read: merge the adapter with the tool that wrote it, and load the "
                "merged model"
            )
        return layout == "grouped_by_expert"

    def writers(self) -> list[Release] | None:
        """The releases of PEFT whose layout the file may have. None if PEFT did not write it."""
        if (version := self._fields.get("peft_version")) is None:
            # PEFT 0.17 gave no version, and nor do tools that imitate later releases.
            return [(0, 17, 0), (0, 19, 1)] if "inference_mode" in self._fields else None
        release = parse_release(version)
        if ".dev" not in version or not (0, 18, 1) < release <= (0, 19, 1):
            return [release]
        # A development version may have the layout of the release before it.
        return [(0, 19, 0) if release == (0, 19, 1) else (0, 18, 1), max(release, (0, 19, 0))]


def make_config(
    settings: Mapping[str, tuple[int, float]], modules_to_save: list[str], peft_version: str
) -> dict[str, Any]:
    """The fields for adapters with these ranks and alphas, by the name of their weight."""
    rank, alpha = next(iter(settings.values()))
    return {
        "peft_type": "LORA",
        "peft_version": peft_version,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: own for name, (own, _) in settings.items() if own != rank},
        "alpha_pattern": {name: own for name, (_, own) in settings.items() if own != alpha},
        "target_modules": [],
        "target_parameters": list(settings),
        "modules_to_save": modules_to_save or None,
    }


def installed_peft() -> str:
    """The installed release, without the suffix of a development version."""
    try:
        return ".".join(map(str, parse_release(importlib.metadata.version("peft"))))
    except importlib.metadata.PackageNotFoundError:
        return _NEWEST_PEFT


def parse_release(version: object) -> Release:
    match = re.match(r"(\d+)\.(\d+)\.(\d+)", version) if isinstance(version, str) else None
    if match is None:
        raise ValueError(f'peft_version={version!r} is no release of PEFT: give one like "0.22.0"')
    return int(match[1]), int(match[2]), int(match[3])


def _entry(mapping: Any, key: str) -> Any:
    return mapping.get(key) if isinstance(mapping, Mapping) else None


def _check_fields(fields: Mapping[str, Any]) -> None:
    for field, plain in (("peft_type", ("LORA",)), ("init_lora_weights", _PLAIN_INITS)):
        if fields.get(field) not in plain:
            raise ValueError(
                f"{NAME} has {field}={fields.get(field)!r}, which is not plain LoRA: merge it with "
                "PEFT, and load the merged model"
            )
    if fields.get("use_rslora") not in (None, True, False):
        raise ValueError(f"{NAME} has use_rslora={fields['use_rslora']!r}: write true or false")
    for field, value in fields.items():
        # Each release of PEFT adds fields for new variants, and writes them switched off.
        is_off = value is None or value is False or value in ([], {})
        if not (is_off or field in _READ or field in _WITHOUT_EFFECT):
            raise ValueError(
                f"{NAME} has {field}={value!r}, which may change what its tensors mean: merge the "
                "adapter with the tool that wrote it, and load the merged model. If the field is "
                "only a note, delete it from the file"
            )


class _Patterns:
    """A default, and regular expressions for the names that differ from it. The first match wins.

    A file may have a pattern for each matrix of each expert. They are indexed by the characters
    that they end in, so that a name is not tried against them all.
    """

    def __init__(self, fields: Mapping[str, Any], patterns: str, default: str) -> None:
        self._field, self._default = default, fields.get(default)
        given = fields.get(patterns) or {}
        try:
            self._entries = [(re.compile(rf"(.*\.)?({key})$"), n) for key, n in given.items()]
        except (AttributeError, re.error) as error:
            raise ValueError(
                f"{NAME} has {patterns}={given!r}: it must map regular expressions to numbers"
            ) from error
        # By which characters of the ending are fixed, and then by those characters.
        self._index: dict[tuple[bool, ...], dict[str, list[int]]] = defaultdict(dict)
        for position, key in enumerate(given):
            ending = _ending(key)
            fixed = tuple(character != "." for character in ending)
            self._index[fixed].setdefault(ending.replace(".", ""), []).append(position)

    def find(self, path: str) -> float:
        entries = (self._entries[position] for position in sorted(self._candidates(path)))
        value: Any = next((n for pattern, n in entries if pattern.match(path)), self._default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ValueError(f"{NAME} has {self._field}={value!r}: it must be a positive number")
        return value

    def _candidates(self, path: str) -> Iterator[int]:
        for fixed, positions in self._index.items():
            if len(fixed) <= len(path):
                ending = zip(path[len(path) - len(fixed) :], fixed, strict=True)
                yield from positions.get("".join(c for c, is_fixed in ending if is_fixed), ())


def _ending(pattern: str) -> str:
    """What every match of the pattern ends in, with a dot for any character. It may be empty."""
    match = re.fullmatch(r"([^|]*?)([\w.]*)\$?", pattern.replace(r"\.", "."))
    return match[2] if match and not match[1].endswith("\\") else ""
