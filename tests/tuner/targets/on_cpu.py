"""Checks of a target against its installed server, with no GPU. Each runs in a process of its own.

python -m tests.tuner.targets.on_cpu SERVER FOLDER

The server's own look-up, launch code and Triton kernel run, the last in Triton's interpreter. Plain
PyTorch stands in for its CUDA kernels.
"""

import importlib
import json
import os
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
from triton.runtime.interpreter import GridExecutor

from moe.runtime.interpreter import exact_arithmetic
from tests.tuner.targets.common import make_target
from tests.tuner.targets.test_targets import SGLANG_NAMES, TILE, VLLM_NAMES
from tuner.cli.verify_vllm import show_vllms_log
from tuner.peers import sglang, vllm
from tuner.targets import get_target
from tuner.targets.base import Cell, Result

TINY = "hw=h100 model.hidden_size=256 model.intermediate_size=384 model.num_experts=4 model.top_k=2"
CASES = (
    "dtype=bf16 ep=2",
    "dtype=fp16 model.activation=relu2",
    "dtype=bf16 model.activation=swiglu_clamped model.expert_bias=true",
    "dtype=fp8 tp=2",
    "dtype=fp8_channel model.activation=geglu",
    "dtype=fp8_tensor",
    "dtype=int8",
    "dtype=int4 tp=2",
    "dtype=fp8 model.shared_intermediate_size=384 server.fused_shared_expert=true",
)


def sort(ids, block, experts, expert_map=None, **options):
    """The rows of each expert, padded to whole blocks."""
    ids = (ids if expert_map is None else expert_map[ids.long()]).flatten()
    order, owners = [], []
    for expert in ids.unique().tolist():
        rows = (ids == expert).nonzero().flatten().tolist()
        order += rows + [len(ids)] * (-len(rows) % block)
        owners += [expert] * (len(order) // block - len(owners))
    return [torch.tensor(each, dtype=torch.int32) for each in (order, owners, [len(order)])]


def quantize(x, depth, per_token=True):
    groups = x.float().view(-1, depth or (x.shape[1] if per_token else x.numel()))
    scales = (groups.abs().amax(1, keepdim=True) / 448).clamp_min(1e-10)
    values = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn).view_as(x)
    return values, scales.view(len(x), -1) if depth or per_token else scales.view(1)


def activate(kind, out, x):
    gate, up = x.float().chunk(2, -1)
    if kind.value == "swigluoai":
        gate, up = x[:, ::2].float().clamp(max=7), x[:, 1::2].float().clamp(-7, 7)
        return out.copy_(gate * (1.702 * gate).sigmoid() * (up + 1))
    if kind.value == "relu2_no_mul":
        return out.copy_(x.relu() ** 2)
    return out.copy_(getattr(torch.nn.functional, kind.value)(gate) * up)


@contextmanager
def vllm_on(gpu):
    def inputs(A, quant_dtype, per_act_token_quant, block_shape, **_):
        depth = block_shape[1] if block_shape else 0
        return quantize(A, depth, per_act_token_quant) if quant_dtype else (A, None)

    kernels = vllm.load().kernels
    kernels.get_device_name_as_file_name.cache_clear()
    with ExitStack() as stack:
        stack.enter_context(vllm.as_if_on(gpu))
        stack.enter_context(patch.object(kernels, "moe_kernel_quantize_input", inputs))
        stack.enter_context(patch.object(kernels, "moe_align_block_size", sort))
        stack.enter_context(patch.object(kernels, "apply_moe_activation", activate))
        stack.enter_context(patch.object(kernels.ops, "moe_sum", lambda x, y: y.copy_(x.sum(1))))
        yield kernels


@contextmanager
def sglang_on(gpu):
    kernels = sglang.load().kernels
    package = sglang.load().package.__name__
    lookup, calls = (
        importlib.import_module(f"{package}.{name}")
        for name in ("fused_moe_triton_config", "fused_moe")
    )
    stand_ins = {
        "per_token_group_quant_fp8": quantize,
        "scaled_fp8_quant": lambda x, _, use_per_token_if_dynamic: quantize(
            x, 0, use_per_token_if_dynamic
        ),
    }
    operator = torch.ops.sglang.inplace_fused_experts.default  # registered for CUDA only
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    lookup.get_moe_configs.cache_clear()
    with (
        patch.multiple(lookup, get_device_name=lambda: gpu.name, _is_hip=gpu.is_amd),
        patch.multiple(kernels, **stand_ins),
        patch.multiple(calls, moe_align_block_size=sort, _has_vllm_ops=False),
        patch.object(calls, "inplace_fused_experts", partial(operator.redispatch, cuda)),
        torch.compiler.set_stance("force_eager"),
    ):
        yield lookup


def check_files(server, folder):
    """The server asks for our name, has our default, and reads our file from the folder."""
    for overrides in {"vllm": VLLM_NAMES, "sglang": SGLANG_NAMES}[server]:
        target = make_target(overrides, f"target={server}", f"out={folder}")
        name, shape = target.path().name, target.shape
        defaults = {cell.tokens: target.default(cell) for cell in target.cells()}
        target.write([Result(Cell(8), TILE, "predicted")])
        with ON[server](target.job.gpu) as lookup:
            target.prepared()
            assert target.path().name == name
            assert target.own == defaults, overrides
            experts = target.wrap(target.job.workload("meta").batch(1).calls[0])
            with patch.dict(os.environ, {target.variable: str(target.job.folder)}):
                lookup.get_moe_configs.cache_clear()
                entry = lookup.try_get_optimal_moe_config(
                    *(weight.shape for weight in experts.weights.values),
                    shape.top_k,
                    name.partition("dtype=")[2].partition(",")[0].removesuffix(".json") or None,
                    9,
                    block_shape=experts.weights.blocks[0],
                    **({"per_channel_quant": True} if "per_channel" in name else {}),
                )
        assert entry == json.loads(target.path().read_text())["8"] == target.to_json(TILE)
        print("read", name)


def check_outputs(server):
    """What the tuner times gives the reference's output."""
    launch = exact_arithmetic()(GridExecutor.__call__)  # It holds for one launch.
    for overrides in CASES:
        job = make_target(TINY, *overrides.split(), f"target={server}").job
        job = replace(job, gpu=replace(job.gpu, cache_bytes=1))
        target, batch = get_target(job), job.workload("cpu").batch(9)
        with ON[server](job.gpu), patch.object(GridExecutor, "__call__", launch):
            error = batch.error(
                target.bind(batch, Cell(9), target.rule(9).within_scale(target.shape))
            )
        assert error < batch.tolerance, (overrides, error)
        print("ran", overrides, f"{error:.4f}")


ON = {"vllm": vllm_on, "sglang": sglang_on}

if __name__ == "__main__":
    show_vllms_log()
    check_files(*sys.argv[1:])
    check_outputs(sys.argv[1])
