"""A Hugging Face config as `MoELayer`'s keyword arguments.

Configs are read by field, so an architecture that nobody listed works if its fields are ordinary.
Where listed families give the same fields different meanings, such a config is refused.
"""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from moe.hf.config import names, schedule
from moe.hf.config.activation import needs_own_shared_activation
from moe.hf.config.fields import Fields
from moe.hf.config.readers import (
    ALL,
    RARE,
    SIZES,
    Found,
    Reader,
    any_activation,
    experts_hidden_size,
)
from moe.hf.source import load_config

_Layer = TypeVar("_Layer")


def from_config(cls: Callable[..., _Layer], config: Any, **overrides: Any) -> _Layer:
    """A layer with random weights. `layer=` is needed only if the layers differ."""
    config = load_config(config)
    built: Any = cls(**read_config(config, **overrides))
    built.model_type = Fields(config, None).values.get("model_type")
    return built


def read_config(source: Any, layer: int | None = None, **overrides: Any) -> dict[str, Any]:
    """`MoELayer`'s keywords, from a dict, a config object, a config.json, its folder or a hub id.

    An override is taken as given, and the fields behind it are not read. A field that is not
    understood is ignored if it is passed as None.
    """
    fields = Fields(load_config(source), layer)
    if feature := _unsupported(fields):
        raise ValueError(
            f"{fields.model_type} has {feature}, which MoELayer lacks: run it in transformers "
            'with moe.register_transformers() and experts_implementation="moe"'
        )
    unread = names.find_unread(fields.everything(), {*schedule.FIELDS, *fields.family.ignored})
    keywords = {k: v for k, v in overrides.items() if k in ALL or k not in unread}
    if "activation" in overrides and not needs_own_shared_activation(fields):
        keywords.setdefault("shared_activation", None)  # It then holds for the shared experts too.
    names.check_waived(unread, overrides)
    found = _read(ALL, fields, keywords)
    return {k: v for k, v in found.items() if v or k not in RARE or k in overrides}


def read_sizes(source: Any, layer: int | None = None, **overrides: Any) -> dict[str, Any]:
    """The five keywords that decide the experts' GEMMs, whatever the router may be.

    `hidden_size` is the experts' own, so the latent size if there is one. An activation that the
    kernels lack is replaced by one of the same shape.
    """
    readers = SIZES | {"hidden_size": experts_hidden_size, "activation": any_activation}
    return _read(readers, Fields(load_config(source), layer), overrides)


def _read(readers: Mapping[str, Reader], fields: Fields, overrides: Found) -> dict[str, Any]:
    found, fixed = dict(overrides), fields.family.fixed
    for keyword, reader in readers.items():
        if keyword in found:
            continue
        given = list(filter(fields.gives, names.BEHIND.get(keyword, ())))
        found[keyword] = reader(fields, found) if given or keyword not in fixed else fixed[keyword]
        if found[keyword] != fixed.get(keyword, found[keyword]):
            raise ValueError(
                f"the config's {given[0]} gives {keyword}={found[keyword]!r}, but "
                f"{fields.model_type} always has {fixed[keyword]!r}: pass {keyword}="
            )
    return found


def _unsupported(fields: Fields) -> str:
    kind = schedule.ORDINARY if fields.layer is None else fields.schedule.kind(fields.layer)
    if kind != schedule.ORDINARY:
        return (
            f"{'a hash-routed block' if kind == 'hash_moe' else 'a block'} ({reprlib.repr(kind)}) "
            f"in layer={fields.layer}, unlike layers "
            f"{fields.schedule.ordinary_layers(fields.schedule.count)}"
        )
    dense = not fields.flag("num_experts", *names.SWITCHES, default=True)  # That error is clearer.
    return "" if dense else fields.family.unsupported
