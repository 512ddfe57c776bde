"""`target=sglang`."""

import re
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from moe.formats.weight import Weight, map_weight
from moe.hf.checkpoint.schemes import read_expert_settings
from moe.hf.checkpoint.settings import section
from moe.integrations.serving import PLAIN
from moe.tables.server_files import version_folder
from moe.tables.server_names import SGLANG, with_shared_expert
from moe.tiles.shape import Shape
from tuner.config.job import Job
from tuner.errors import TunerError
from tuner.peers.common import ServerTile
from tuner.peers.sglang import SglangExperts, load
from tuner.targets.server.advice import TRITON, Comparison, advice_notes
from tuner.targets.server.base import ServerTarget
from tuner.targets.server.launch import backend_flag, needs_wna16, serve_command, wna16_notes
from tuner.targets.server.sglang_fusion import fuses_by_default, fuses_shared_expert
from tuner.workload.batches import Call

_TRITON_GROUPS = (32, 128)  # These are the int4 groups of compressed-tensors that it takes.
_SMALL_SHARED_MEMORY = 128 * 1024


class SglangTarget(ServerTarget):
    server = SGLANG
    variable = "SGLANG_MOE_CONFIG_DIR"
    experts = SglangExperts

    def __init__(self, job: Job) -> None:
        self.fused = fuses_shared_expert(job)
        super().__init__(job)
        if job.mode == "tune" and (reason := _off_triton(job)):
            raise TunerError(
                f"SGLang {reason}, so it reads no file: use target=moe, and serve with "
                f"{backend_flag(SGLANG, PLAIN)}"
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

    def layer_shape(self) -> Shape:
        """Our back ends get a fused shared expert too, and look up their tables with it."""
        shape = super().layer_shape()
        return with_shared_expert(shape) if self.fused else shape

    def closing_lines(self) -> list[str]:
        *lines, command = super().closing_lines()
        apart = fuses_by_default(self.job) and not self.fused
        return [*lines, command + " --disable-shared-experts-fusion" * apart]

    def triton_command(self) -> str:
        if needs_wna16(self.job):
            return f"{serve_command(SGLANG, self.job)} --quantization moe_wna16"
        return super().triton_command()

    def notes(self) -> list[str]:
        notes = [*super().notes(), *advice_notes(self.server, self.job, self.comparison)]
        if (self.comparison or Comparison()).fastest() == TRITON:
            otherwise = "use --moe-runner-backend triton in its place"
            if self.job.format != "int4":
                otherwise = "SGLang has no Triton kernel"
            notes.append(f"{self.variable} hides all the files that SGLang ships.")
            notes += wna16_notes(self.job, otherwise)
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


def _off_triton(job: Job) -> str | None:
    """Why SGLang cannot run a compressed-tensors checkpoint on its Triton kernel."""
    stored = job.quantization.experts
    if job.quantization.method != "compressed-tensors" or job.format != job.quantization.format:
        return None
    assert stored is not None and job.hf_model is not None
    if job.format.startswith("int"):
        ordered = section(read_expert_settings(job.hf_model) or {}, "weights").get("actorder")
        usual = stored.block[1] in _TRITON_GROUPS and not (stored.zero_points or ordered)
        if job.format != "int4" or not usual:
            return (
                "runs compressed-tensors' integers on Triton only if they are symmetric int4 in "
                "groups of 32 or 128, with no actorder"
            )
    size = job.shape.intermediate_size
    if any(side > 1 and size % side for side in stored.block):
        return f"refuses compressed-tensors' blocks where a rank's {size} columns cut them"
    return None


def _with_one_more(weight: Weight) -> Weight:
    """The weights with a copy of the first expert after the last."""
    return map_weight(lambda tensor: torch.cat([tensor, tensor[:1]]), weight)
