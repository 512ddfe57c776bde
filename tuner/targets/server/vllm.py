"""`target=vllm`."""

from collections.abc import Sequence
from typing import Any

import triton

from moe.tables.lookup import FOLDER_VARIABLE
from moe.tables.server_names import VLLM
from moe.tiles.shape import Shape
from tuner.peers import backends
from tuner.peers.common import ServerTile
from tuner.peers.vllm import VllmExperts, entry_of, load
from tuner.targets.base import LAYER, PACKED, Cell, Choice, UnavailableError
from tuner.targets.server.advice import BACKENDS, DEFAULT, FLAGS, TRITON, Comparison, in_vllm, label
from tuner.targets.server.base import ServerTarget
from tuner.targets.server.launch import export, model_word, needs_wna16, wna16_notes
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

    def layer_shape(self) -> Shape:
        return in_vllm(self.job.shape)

    def rivals(self) -> Sequence[Choice]:
        if not self.options.compare:
            return ()
        job = self.job
        ours = [LAYER] * (job.format in BACKENDS) + [PACKED] * (job.format == "bf16")
        # The default comes last: if it ends the process, only it is lost.
        return ours + [DEFAULT] * (backends.default_backend(job) not in (None, "triton"))

    def compile(self, batch: Batch, cell: Cell, choice: Choice) -> None:
        if choice != DEFAULT:
            super().compile(batch, cell, choice)

    def bind(self, batch: Batch, cell: Cell, choice: Choice) -> Run:
        if choice != DEFAULT:
            return super().bind(batch, cell, choice)
        try:
            return backends.bind(str(backends.default_backend(self.job)), self.job, batch)
        except (ValueError, ImportError) as error:
            raise UnavailableError(" ".join(str(error).split())) from None

    def to_json(self, choice: ServerTile) -> dict[str, Any]:
        return entry_of(choice, self.format)

    def heading(self) -> dict[str, Any]:
        return {"triton_version": triton.__version__} if self.job.source == "measured" else {}

    def closing_lines(self) -> list[str]:
        job, fastest = self.job, (self.comparison or Comparison()).fastest()
        command = f"vllm serve {model_word(job)} -tp {job.tp * job.ep}"
        command += " --enable-expert-parallel" * (job.ep > 1)
        if fastest == DEFAULT:
            return [command]
        if fastest == TRITON:
            command += " --quantization moe_wna16" * needs_wna16(job)
            return [export(self.variable, job.folder), f"{command} --moe-backend triton"]
        tables = [export(FOLDER_VARIABLE, f) for f in job.layer_folders[:1] if f.is_dir()]
        return [*tables, f"{command} --moe-backend {FLAGS[fastest]}"]

    def notes(self) -> list[str]:
        notes, ranks = super().notes(), self.job.tp * self.job.ep
        if self.job.tp > 1 and self.job.ep > 1:
            notes.append(
                f"vLLM never splits experts both ways: on {ranks} GPUs it reads the file of "
                f"tp={ranks} or of ep={ranks}, and not this one."
            )
        return notes + self._advice(self.comparison or Comparison())

    def _advice(self, found: Comparison) -> list[str]:
        """What the closing lines rest on, and what they do not."""
        default, fastest, notes = backends.default_backend(self.job), found.fastest(), []
        notes += [f"{label(name)} was not timed: {why}." for name, why in found.untimed.items()]
        if default == "triton":
            notes.append(f"Here vLLM {self.server.tested} picks its Triton back end by itself.")
        elif DEFAULT in found.means():
            notes.append(f"vLLM's default back end here is {default}.")
        else:
            notes.append(
                f"Caution: forcing Triton may be slower than vLLM's default back end"
                f"{f' ({default})' if default else ''}, and so may the command below. Compare them "
                "in a server with mode=serve serve.engine=vllm."
            )
        if len(found.means()) > 1:
            notes.append(
                f"The fastest that was timed is {label(fastest)}, by the geometric mean over these "
                "token counts, for the experts alone."
            )
        if fastest == PACKED:
            notes.append(
                "moe_bf12 rounds the few smallest weights of each row. Of the back ends that keep "
                f"every bit, the fastest is {label(found.fastest(without=PACKED))}."
            )
        return notes + (wna16_notes(self.job, "drop it") if fastest == TRITON else [])
