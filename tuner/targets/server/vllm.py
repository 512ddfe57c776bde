"""`target=vllm`."""

from collections.abc import Sequence
from typing import Any

import triton

from moe.tables.server_names import VLLM
from tuner.peers.common import ServerTile
from tuner.peers.registry import bind_backend, default_backend
from tuner.peers.vllm import VllmExperts, entry_of, load
from tuner.targets.base import Cell, Choice, UnavailableError
from tuner.targets.server.advice import DEFAULT, TRITON, Comparison, advice_notes
from tuner.targets.server.base import ServerTarget
from tuner.targets.server.launch import backend_flag, needs_wna16, serve_command, wna16_notes
from tuner.timing import Run
from tuner.workload.batches import Batch


class VllmTarget(ServerTarget):
    server = VLLM
    variable = "VLLM_TUNED_CONFIG_FOLDER"
    experts = VllmExperts

    def rule(self, tokens: int) -> ServerTile:
        def step(*pairs: tuple[int, int], otherwise: int) -> int:
            return next((value for most, value in pairs if tokens <= most), otherwise)

        shape, amd = self.shape, self.job.gpu.is_amd
        if self.format.grouped:
            return self._grouped_rule(tokens, step((20, 16), (40, 32), otherwise=64))
        if self.format.block_scaled:
            side = shape.up_block[0]
            narrow = not amd and side >= 64
            n = step((8, 64), otherwise=side) if narrow else side
            stages = 2 if amd else step((4, 4), otherwise=3) if narrow else 3
            m, group = step((64, 16), otherwise=64), step((16, 1), otherwise=32)
            return ServerTile(m, n, side, group, 4, stages)
        return ServerTile(
            step((32, 16), (96, 32), (512, 64), otherwise=128),
            step((64, 64), otherwise=128),
            128 if self.format.fp8 else step((64, 128), otherwise=64),
            16 if tokens // shape.num_experts > 128 else 1,
            step((128, 4), otherwise=8),
            2 if amd else step((32, 4), otherwise=3),
        )

    def _grouped_rule(self, tokens: int, block_m: int) -> ServerTile:
        shape, amd = self.shape, self.job.gpu.is_amd
        if not amd and shape.format == "int4" and tokens * shape.top_k <= 6 * shape.num_experts:
            block_m = min(16, triton.next_power_of_2(tokens))
        n, k = (32, 64) if tokens == 1 else (64, 32)
        return ServerTile(block_m, n, k, num_stages=2 if amd else 3)

    def preload(self) -> None:
        load()

    def rivals(self) -> Sequence[Choice]:
        other = self.options.compare and default_backend(self.job) not in (None, "triton")
        # The default comes last, so that the others' times are kept if it ends the process.
        return [*super().rivals(), *[DEFAULT] * other]

    def compile(self, batch: Batch, cell: Cell, choice: Choice) -> None:
        if choice != DEFAULT:
            super().compile(batch, cell, choice)

    def bind(self, batch: Batch, cell: Cell, choice: Choice) -> Run:
        if choice != DEFAULT:
            return super().bind(batch, cell, choice)
        try:
            return bind_backend(str(default_backend(self.job)), self.job, batch)
        except (ValueError, ImportError) as error:
            raise UnavailableError(" ".join(str(error).split())) from None

    def to_json(self, choice: ServerTile) -> dict[str, Any]:
        return entry_of(choice, self.format)

    def heading(self) -> dict[str, Any]:
        return {"triton_version": triton.__version__} if self.job.source == "measured" else {}

    def triton_command(self) -> str:
        command = serve_command(VLLM, self.job) + " --quantization moe_wna16" * needs_wna16(
            self.job
        )
        return f"{command} {backend_flag(VLLM, 'triton')}"

    def notes(self) -> list[str]:
        notes, ranks = super().notes(), self.job.tp * self.job.ep
        if self.job.tp > 1 and self.job.ep > 1:
            notes.append(
                f"vLLM never splits experts both ways: on {ranks} GPUs it reads the file of "
                f"tp={ranks} or of ep={ranks}, and not this one."
            )
        on_triton = (self.comparison or Comparison()).fastest() == TRITON
        notes += advice_notes(self.server, self.job, self.comparison)
        return notes + (wna16_notes(self.job, "drop it") if on_triton else [])
