"""What the back end leaves to SGLang, and the line that says so. Nothing here imports SGLang."""

import logging
import math
from functools import cache
from typing import Any

SMALLEST_BLOCK = 32
# These models choose the layout of their experts, or multiply them, in their own code.
OWN_EXPERTS = ("Beam", "Inkling", "MuseSpark")

log = logging.getLogger("sglang.moe")

# With each of these options, SGLang moves or multiplies the experts' weights itself.
_SWITCHES = (
    *("enable_lora", "lora_paths", "enable_paged_experts", "kt_weight_path"),
    *("enable_nvidia_megakernel", "enable_amd_monokernel", "cuda_graph_persistence"),
)
_AT_MOST = {"cpu_offload_gb": 0, "offload_group_size": 0, "dwdp_size": 1}
# The other loaders copy tensors that are already in some back end's layout.
_CHECKPOINT_LOADERS = (
    *("auto", "pt", "safetensors", "instanttensor", "npcache", "dummy", "mistral"),
    *("fastsafetensors", "runai_streamer"),
)


def options_refusal(options: Any) -> str | None:
    """Why no layer can run our kernels. `options` has the fields of SGLang's `ServerArgs`."""
    if options.use_ray:
        return "SGLang's Ray workers load no plugins"
    used = [name for name in _SWITCHES if getattr(options, name)]
    used += [name for name, most in _AT_MOST.items() if getattr(options, name) > most]
    for name, taken in (
        ("moe_a2a_backend", (None, "none")),
        ("weight_cache_mode", ("off",)),
        ("load_format", _CHECKPOINT_LOADERS),
    ):
        if (value := getattr(options, name)) not in taken:
            used.append(f"{name} {value}")
    if not used:
        return None
    option, _, value = used[0].partition(" ")
    return f"it does not work with --{option.replace('_', '-')} {value}".rstrip()


def split_refusal(format: str, block: tuple[int, int], intermediate: int) -> str | None:
    """Why a rank cannot hold `intermediate` columns of weights with one scale for each `block`.

    Where the split crosses a block, the scales are repeated onto a finer one. gpt-oss needs no such
    check, since SGLang splits its mxfp4 experts by whole groups.
    """
    least = SMALLEST_BLOCK if format in ("fp8", "int4", "int8") else math.inf
    for side in block:
        if side > 1 and intermediate % side and math.gcd(side, intermediate) < least:
            return (
                f"a rank's intermediate size of {intermediate} cuts the {format} blocks of {side} "
                "too finely (use a smaller --tp-size, or --ep-size)"
            )
    return None


def say_declined(backend: str, reason: str) -> None:
    say(f"--moe-runner-backend {backend} leaves experts to SGLang's own choice: {reason}.")


def say_unchanged(backend: str, reason: str) -> None:
    say(f"--moe-runner-backend {backend} runs experts as moe does: {reason}.")


@cache
def say(line: str) -> None:
    """Log a line once, and at any log level: `sglang.Engine` hides warnings by default."""
    log.log(max(logging.WARNING, log.getEffectiveLevel()), line)
