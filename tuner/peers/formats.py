"""How the servers' Triton kernels take each of our formats. Both servers agree on all of it."""

from typing import Literal, NamedTuple

from moe.tables.server_names import DTYPES
from moe.tiles.shape import Shape

_SWITCHES = ("fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16")


class ServerFormat(NamedTuple):
    name: str  # ours
    # What one scale covers: a block of rows by K, a group along a row, a row, or a matrix.
    scales: Literal["block", "group", "row", "matrix"] | None = None
    depths: tuple[int, ...] = (64, 128, 256)  # the values of BLOCK_SIZE_K that a search tries

    @property
    def dtype(self) -> str | None:
        """The servers' name for it."""
        return DTYPES[self.name] or None

    @property
    def fp8(self) -> bool:
        """Whether the activations are quantised too."""
        return self.dtype == "fp8_w8a8"

    @property
    def block_scaled(self) -> bool:
        """Whether each step of the main loop takes one scale, and so may not span two."""
        return self.scales == "block"

    @property
    def grouped(self) -> bool:
        """Whether it runs on the kernel for AWQ and GPTQ checkpoints, as served integers do."""
        return self.scales == "group"

    @property
    def per_channel(self) -> bool:
        """Whether activations get a scale for each token, as the weights have for each row."""
        return self.fp8 and self.scales == "row"

    def switches(self) -> dict[str, bool]:
        """The keywords that select it in a launcher."""
        flags = {f"use_{dtype}": dtype == self.dtype for dtype in _SWITCHES}
        return flags | {"per_channel_quant": self.per_channel}

    def block_shape(self, block: tuple[int, int]) -> list[int] | None:
        """The launchers' `block_shape` for scales on this block."""
        if self.scales == "group":
            return [0, block[1]]
        return list(block) if self.block_scaled else None

    def step_depths(self, served: Shape) -> tuple[int, ...]:
        """A BLOCK_SIZE_K above the scale block is clamped by vLLM, and wrong in SGLang."""
        if self.block_scaled:
            return tuple(depth for depth in self.depths if depth <= served.up_block[1] < 4 * depth)
        return self.depths


SERVER_FORMATS = {
    format.name: format
    for format in (
        ServerFormat("bf16"),
        ServerFormat("fp16"),
        ServerFormat("fp32", depths=(32, 64, 128)),
        ServerFormat("fp8", "block", depths=(32, 64, 128)),
        ServerFormat("fp8_tensor", "matrix"),
        ServerFormat("fp8_channel", "row"),
        ServerFormat("int8", "group", depths=(32, 64, 128)),
        ServerFormat("int4", "group", depths=(32, 64, 128)),
    )
}
