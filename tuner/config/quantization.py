"""How a model's experts are stored, and which format a job takes when `dtype=` names none."""

from contextlib import suppress
from typing import NamedTuple

from moe.formats.base import Extent
from moe.hf.checkpoint.rules import read_quantization
from moe.hf.source import Source, load_config
from moe.integrations.serving import A8, PLAIN
from moe.integrations.serving.backends import served_format, source_of
from moe.integrations.serving.checkpoint import StoredExperts, read_experts
from moe.integrations.serving.packing import group_refusal
from moe.integrations.serving.schemes import UNQUANTIZED
from tuner.config.fields import as_list
from tuner.config.schema import Config

_PLAIN_FORMATS = [scheme.format for scheme in UNQUANTIZED.values()]


class Quantization(NamedTuple):
    """What a checkpoint's config or a preset says of the experts. Unknown values are None."""

    method: str | None = None  # the config's `quant_method`
    format: str | None = None  # of the stored weights, if they are quantised
    served: str | None = None  # the format that the back end `moe` runs them in
    experts: StoredExperts | None = None  # only for a checkpoint

    def block(self, format: str) -> Extent | None:
        """The checkpoint's scale block, if a job in `format` has the checkpoint's scales."""
        same = self.experts and source_of(format)[1] == self.format
        return self.experts.block if self.experts and same else None


def find_quantization(config: Config) -> Quantization:
    if not config.hf_model:
        if not config.model.ships_in:
            return Quantization()
        backend, stored = source_of(config.model.ships_in)
        return Quantization(None, stored, served_format(PLAIN, stored, backend == A8))
    experts, method = read_experts(config.hf_model), None
    with suppress(ValueError):  # `experts.declined` has the reason.
        settings = read_quantization(load_config(config.hf_model), Source.of(config.hf_model))
        method = settings.get("quant_method")
    if experts.scheme is None:
        return Quantization(method, experts=experts)
    stored = experts.scheme.format
    served = served_format(PLAIN, stored, experts.fp8_activations)
    served = stored if group_refusal(served, experts.block[1]) else served
    return Quantization(method, None if stored in _PLAIN_FORMATS else stored, served, experts)


def job_format(config: Config, found: Quantization) -> str:
    """`dtype=` if it is given. Otherwise a checkpoint's own format, and bf16 for a preset."""
    if config.dtype.format:
        return config.dtype.format
    if config.mode == "check":
        declined = found.experts and found.experts.declined
        return found.served if found.served and not declined else "bf16"
    in_transformers = config.mode == "serve" and config.serve.engine == "transformers"
    trains = found.format and "backward" in as_list(config.passes)
    if not config.hf_model or not found.served or in_transformers or trains:
        return "bf16"
    ours = config.target == "moe" and config.mode != "serve"
    return found.served if ours else found.format or found.served
