"""`target=vllm`."""

import shlex
from typing import Any

import triton

from moe.tables.server_names import VLLM
from tuner.servers.common import ServerTile
from tuner.servers.vllm import VllmExperts, entry_of, load
from tuner.targets.server import ServerTarget


class VllmTarget(ServerTarget):
    server = VLLM
    variable = "VLLM_TUNED_CONFIG_FOLDER"
    experts = VllmExperts

    def rule(self, tokens: int) -> ServerTile:
        def step(*pairs: tuple[int, int], otherwise: int) -> int:
            return next((value for most, value in pairs if tokens <= most), otherwise)

        shape, amd = self.shape, self.job.gpu.is_amd
        if self.format.packed:
            return self._int4_rule(tokens, step((20, 16), (40, 32), otherwise=64))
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

    def _int4_rule(self, tokens: int, block_m: int) -> ServerTile:
        shape, amd = self.shape, self.job.gpu.is_amd
        if not amd and tokens * shape.top_k <= 6 * shape.num_experts:
            block_m = min(16, triton.next_power_of_2(tokens))
        n, k = (32, 64) if tokens == 1 else (64, 32)
        return ServerTile(block_m, n, k, num_stages=2 if amd else 3)

    def preload(self) -> None:
        load()

    def to_json(self, choice: ServerTile) -> dict[str, Any]:
        return entry_of(choice, self.format)

    def heading(self) -> dict[str, Any]:
        return {"triton_version": triton.__version__} if self.job.source == "measured" else {}

    def closing_lines(self) -> list[str]:
        job = self.job
        split = f" -tp {job.tp * job.ep}" + " --enable-expert-parallel" * (job.ep > 1)
        return [
            f"export {self.variable}={shlex.quote(str(job.folder.resolve()))}",
            f"vllm serve MODEL{split} --moe-backend triton",
        ]

    def notes(self) -> list[str]:
        if self.job.tp == 1 or self.job.ep == 1:
            return super().notes()
        ranks = self.job.tp * self.job.ep
        return [
            *super().notes(),
            f"vLLM never splits experts both ways: on {ranks} GPUs it reads the file of "
            f"tp={ranks} or of ep={ranks}, and not this one.",
        ]
