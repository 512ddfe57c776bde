"""The options of the server targets, mounted as `server.*`."""

from dataclasses import dataclass


@dataclass
class ServerOptions:
    # A file of either server, or a folder of them, whose tiles are tried first. Unset, it is the
    # folder that the server's environment variable names.
    start: str | None = None
    # Whether SGLang runs the shared expert as one more routed expert. Unset, its own rule decides.
    fused_shared_expert: bool | None = None
    # The Triton release that SGLang will run on, which names its folder. Unset, the installed one.
    triton_version: str | None = None
