"""Which of a server's back ends to serve with, from their times on the same work."""

import math
import statistics
from dataclasses import dataclass, field

from moe.integrations.serving import NAMES, PLAIN
from moe.tables.server_names import Server
from tuner.config.job import Job
from tuner.peers.registry import default_backend
from tuner.targets.base import LAYER, Choice

# The other contenders are `LAYER`, which is the back end `moe`, and our other back ends by name.
TRITON = "Triton, tuned"
DEFAULT = "the server's default"
# Serving is mostly decoding, so three of these four token counts are small.
TOKENS = (8, 64, 256, 4096)
_LEAST_GAIN = 1.01


@dataclass
class Comparison:
    """The times of some back ends, each taken in turns with the tuned Triton tiles."""

    triton_us: dict[int, float] = field(default_factory=dict)  # by token count
    ratios: dict[Choice, dict[int, float]] = field(default_factory=dict)  # its time over Triton's
    noise: float = 0.0  # the largest at any token count
    untimed: dict[Choice, str] = field(default_factory=dict)  # with the reason

    def means(self) -> dict[Choice, float]:
        """The geometric mean of the ratios, for those that ran at every token count."""
        whole = {
            name: statistics.geometric_mean(ratios.values())
            for name, ratios in self.ratios.items()
            if ratios and ratios.keys() == self.triton_us.keys() and name not in self.untimed
        }
        return {TRITON: 1.0} | whole

    def fastest(self, exact: bool = False) -> Choice:
        """The fastest back end. Within the noise, the one that changes a server least wins.

        With `exact`, the back ends that round the weights or the activations further are left out.
        """
        means, margin = self.means(), self.noise / math.sqrt(len(self.triton_us) or 1)
        order = [n for n in (DEFAULT, TRITON, LAYER, *(() if exact else NAMES)) if n in means]
        limit = min(means[name] for name in order) * max(_LEAST_GAIN, 1 + margin)
        return next(name for name in order if means[name] <= limit)

    def rows(self) -> list[list[str]]:
        rows = [["Back end", *(f"T={tokens} us" for tokens in self.triton_us), "Speed-up"]]
        for name, mean in self.means().items():
            ratios = self.ratios.get(name, {})
            times = (f"{us * ratios.get(n, 1.0):.1f}" for n, us in self.triton_us.items())
            rows.append([label(name), *times, f"{1 / mean:.2f}x"])
        return rows


def label(contender: Choice) -> str:
    """For one of our back ends, this is also the value of the server's flag."""
    return PLAIN if contender == LAYER else contender


def advice_notes(server: Server, job: Job, comparison: Comparison | None) -> list[str]:
    """Notes that say which back ends the recommended command was compared with."""
    found, title = comparison or Comparison(), server.title
    default, fastest = default_backend(job, server), found.fastest()
    notes = [f"Not timed: {label(name)} ({why})." for name, why in found.untimed.items()]
    if default == "triton":
        notes.append(f"Here {title} {server.tested} picks its Triton back end by it")
    elif DEFAULT in found.means():
        notes.append(f"{title}'s default back end here is {default}.")
    else:
        notes.append(
            f"Caution: forcing Triton may be slower than {title}'s default back end"
            f"{f' ({default})' if default else ''}, and so may the command below. Compare them "
            f"in a server with mode=serve serve.engine={server.package}."
        )
    if len(found.means()) > 1:
        notes.append(
            f"The fastest that was timed is {label(fastest)}, by the geometric mean over these "
            "token counts, for the experts alone."
        )
    if fastest in NAMES:
        notes.append(
            f"{fastest} rounds more than the checkpoint asks for. Of the back ends that keep "
            f"every bit, the fastest is {label(found.fastest(exact=True))}."
        )
    return notes
