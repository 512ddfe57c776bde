"""`target=sglang`."""

import re
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from moe.formats.weight import Weight, map_weight
from moe.tables.server_files import version_folder
from moe.tables.server_names import SGLANG, with_shared_expert
from moe.tiles.shape import Shape
from tuner.errors import TunerError
from tuner.peers.common import ServerTile
from tuner.peers.sglang import SglangExperts, load
from tuner.targets.server.base import ServerTarget
from tuner.targets.server.launch import export, model_word, needs_wna16, wna16_notes
from tuner.workload.batches import Call

_KIMI_EXPERTS = 384  # SGLang leaves this model's shared expert apart.
_DEEPSEEK_EXPERTS = 256  # And this one's, if it is in compressed-tensors' int4.
_QWEN3_NEXT = 512, 512  # its experts, and their intermediate size
_SMALL_SHARED_MEMORY = 128 * 1024


class SglangTarget(ServerTarget):
    server = SGLANG
    variable = "SGLANG_MOE_CONFIG_DIR"
    experts = SglangExperts

    @property
    def fused(self) -> bool:
        """Whether the shared expert runs as one more routed expert."""
        forced = self.options.fused_shared_expert
        return self._fuses_by_default() if forced is None else forced

    def _fuses_by_default(self) -> bool:
        job, layer = self.job, self.job.layer
        if layer.get("shared_intermediate_size") != layer["intermediate_size"]:
            return False
        if layer.get("shared_gate"):  # Of the Qwen models, SGLang fuses only Qwen3-Next's.
            sizes = layer["num_experts"], layer["intermediate_size"]
            return sizes == _QWEN3_NEXT and not job.gpu.is_amd
        deepseek = layer["num_experts"] == _DEEPSEEK_EXPERTS
        return bool(  # DeepSeek-V3, GLM-5 and GLM-4.5; not DeepSeek-V4
            layer.get("selection_bias")
            and layer.get("scoring") != "sqrtsoftplus"
            and layer["num_experts"] != _KIMI_EXPERTS
            and (job.ep == 1 or job.gpu.is_amd)
            and not (deepseek and job.format == "int4" and not needs_wna16(job))
        )

    def held(self) -> Shape:
        return with_shared_expert(self.job.shape) if self.fused else self.job.shape

    def rule(self, tokens: int) -> ServerTile:
        shape, gpu = self.shape, self.job.gpu
        few, stages = tokens <= shape.num_experts, 2 if gpu.is_amd else 3
        if self.format.block_scaled:
            return ServerTile(64, *shape.up_block, 32, 4, stages)
        if not self.format.fp8:
            return (
                ServerTile(16, 32, 64, 1, 4, stages)
                if few
                else ServerTile(64, 64, 32, 8, 4, stages)
            )
        if not gpu.is_amd and gpu.shared_memory < _SMALL_SHARED_MEMORY:
            return ServerTile(32, 64, 256, 1, 4, 4) if few else ServerTile(64, 128, 256, 64, 4, 2)
        deep = 2 if gpu.is_amd else 4
        return (
            ServerTile(64, 128, 128, 1, 4, deep) if few else ServerTile(128, 256, 128, 32, 8, deep)
        )

    def preload(self) -> None:
        load()

    def weights(self, call: Call) -> list[Any]:
        parts = super().weights(call)
        return [_with_one_more(p) if self.fused and p is not None else p for p in parts]

    def inputs(self, call: Call) -> tuple[Tensor, Tensor, Tensor]:
        """SGLang's router gives -1 for another rank's expert.

        A fused shared expert gets a weight of 0: the same work, and the reference's output.
        """
        (ids, topk_weights), local = call.routing, self.job.shape.num_experts
        ids = ids.where(ids < local, -1)
        if self.fused:
            ids = torch.nn.functional.pad(ids, (0, 1), value=local)
            topk_weights = torch.nn.functional.pad(topk_weights, (0, 1))
        return call.x, ids, topk_weights

    def path(self) -> Path:
        version = self.options.triton_version or triton.__version__
        # Any other folder name makes SGLang's look-up raise.
        if not (release := re.match(r"\d+\.\d+\.\d+", version)):
            raise TunerError(f"server.triton_version={version}: give a release such as 3.8.0")
        return self.job.folder / version_folder(release[0]) / super().path().name

    def closing_lines(self) -> list[str]:
        job = self.job
        flags = f"--tp-size {job.tp * job.ep}" + f" --ep-size {job.ep}" * (job.ep > 1)
        flags += " --quantization moe_wna16" if needs_wna16(job) else " --moe-runner-backend triton"
        flags += " --disable-shared-experts-fusion" * (self._fuses_by_default() and not self.fused)
        return [
            export(self.variable, job.folder),
            f"python -m sglang.launch_server --model-path {model_word(job)} {flags}",
        ]

    def notes(self) -> list[str]:
        notes = [
            *super().notes(),
            "target=sglang has not been run on a GPU by this project; SGLang's loader has been "
            "checked to read its files.",
            f"{self.variable} hides all the files that SGLang ships.",
            "SGLang's default back end was not timed, and forcing Triton may be slower than it.",
            *wna16_notes(self.job, "use --moe-runner-backend triton in its place"),
        ]
        if self.fused:
            notes.append(
                f"E={self.shape.num_experts} counts the shared expert, which SGLang fuses. If its "
                "log asks for one fewer, pass server.fused_shared_expert=false."
            )
        if self.shipped and self.shipped.down:
            notes.append(
                "SGLang also ships a _down file for this shape. The default here leaves it out, so "
                "compare the two in the server."
            )
        return notes


def _with_one_more(weight: Weight) -> Weight:
    """The weights with a copy of the first expert after the last."""
    return map_weight(lambda tensor: torch.cat([tensor, tensor[:1]]), weight)
