"""Which format each back end runs a checkpoint's experts in."""

from moe.integrations.serving import A8, BF12, FP7, PLAIN

# For each back end, the checkpoint formats that it changes. It runs the others as `moe` does.
CHANGES: dict[str, dict[str, str]] = {
    PLAIN: {},
    BF12: {"bf16": "bf12"},
    FP7: {"fp8": "fp7"},
    A8: {"mxfp4": "mxfp4_a8", "int4": "int4_a8"},
}


def served_format(backend: str, format: str, fp8_activations: bool = False) -> str:
    """What `backend` makes of a checkpoint in `format`, which may ask for `fp8_activations`."""
    changes = CHANGES[backend] | (CHANGES[A8] if fp8_activations else {})
    return changes.get(format, format)


def unchanged_reason(backend: str, format: str) -> str | None:
    """Why experts that end up in `format` are not what the back end's name asks for."""
    changes = CHANGES[backend]
    if not changes or format in changes.values():
        return None
    needed = " or ".join("block fp8" if name == "fp8" else name for name in changes)
    return f"they are {format}, not {needed}"


def balancer_refusal(format: str) -> str | None:
    """Why `format` cannot be used with a server's expert balancer, which moves experts' bytes.

    Whether a layer is packed as fp7 depends on its weights, so two ranks could decide differently.
    """
    if format == "fp7":
        return "the expert balancer needs one format in all layers and on all ranks"
    return None


def source_of(format: str) -> tuple[str, str]:
    """The back end that runs `format`, and the format of the checkpoint that it needs."""
    for backend, changes in CHANGES.items():
        for stored, served in changes.items():
            if served == format:
                return backend, stored
    return PLAIN, format
