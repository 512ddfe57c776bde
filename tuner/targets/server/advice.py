"""Which of vLLM's back ends to serve with, from their times on the same work."""

import math
import statistics
from dataclasses import dataclass, field

from moe.tables.server_names import VLLM
from moe.tiles.shape import Shape
from tuner.targets.base import LAYER, PACKED, Choice

TRITON = "Triton, tuned"
DEFAULT = "vLLM's default"
# `vllm serve --moe-backend` takes these. The default back end needs no flag.
FLAGS = {TRITON: "triton", LAYER: "moe", PACKED: "moe_bf12"}
# The one of ours that runs each format in vLLM.
BACKENDS = dict.fromkeys(("bf16", "fp16", "fp8", "fp8_channel", "fp8_tensor"), FLAGS[LAYER])
BACKENDS["bf12"] = FLAGS[PACKED]
# Serving is mostly decoding, so three of the four are such batches.
TOKENS = (8, 64, 256, 4096)
_LEAST_GAIN = 1.01


@dataclass
class Comparison:
    """Each contender was raced against the tuned Triton tiles."""

    triton_us: dict[int, float] = field(default_factory=dict)  # by token count
    ratios: dict[Choice, dict[int, float]] = field(default_factory=dict)  # its time over Triton's
    noise: float = 0.0  # the largest in any race
    untimed: dict[Choice, str] = field(default_factory=dict)  # with the reason

    def means(self) -> dict[Choice, float]:
        """The geometric mean of the ratios, for those that ran at every token count."""
        whole = {
            name: statistics.geometric_mean(ratios.values())
            for name, ratios in self.ratios.items()
            if ratios and ratios.keys() == self.triton_us.keys() and name not in self.untimed
        }
        return {TRITON: 1.0} | whole

    def fastest(self, without: Choice = None) -> Choice:
        """Within the noise, the one that changes least about a server wins."""
        means, margin = self.means(), self.noise / math.sqrt(len(self.triton_us) or 1)
        order = [n for n in (DEFAULT, TRITON, LAYER, PACKED) if n in means and n != without]
        limit = min(means[name] for name in order) * max(_LEAST_GAIN, 1 + margin)
        return next(name for name in order if means[name] <= limit)

    def rows(self) -> list[list[str]]:
        rows = [["Back end", *(f"T={tokens} us" for tokens in self.triton_us), "Speed-up"]]
        for name, mean in self.means().items():
            ratios = self.ratios.get(name, {})
            times = (f"{us * ratios.get(n, 1.0):.1f}" for n, us in self.triton_us.items())
            rows.append([label(name), *times, f"{1 / mean:.2f}x"])
        return rows


def in_vllm(shape: Shape) -> Shape:
    """What our back end is given. Where a shard cuts fp8 blocks, vLLM makes them square."""
    return VLLM.served(shape) if shape.format == "fp8" else shape


def label(contender: Choice) -> str:
    return FLAGS[contender] if contender in (LAYER, PACKED) else contender
