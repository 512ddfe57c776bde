"""Humming's indexed GEMMs, which vLLM runs on Hopper for 4-bit and other narrow weights."""

import json
import math
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe.formats.base import Projection
from moe.integrations.serving.backends import source_of
from tuner.config.job import Job
from tuner.peers.backends import common
from tuner.peers.backends.common import vllm_module
from tuner.peers.base import Entries, converted, require, require_layer, require_package
from tuner.peers.vllm import VLLM_ACTIVATIONS
from tuner.workload.batches import Batch, Call

# Its names for the types of the values and of the scales.
_TYPES = {
    "int8": ("uint8", "bfloat16"),
    "int4": ("uint4", "bfloat16"),
    "mxfp4": ("float4e2m1", "float8e8m0"),
    "nvfp4": ("float4e2m1", "float8e4m3"),
    "mxfp8": ("float8e4m3", "float8e8m0"),
}
_WITH_FP8 = ("mxfp4_a8", "int4_a8")
_FP8_GROUP = 128
_COMPUTE = {"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": "indexed"}
_LOCKS_PER_MULTIPROCESSOR = 8


class _Matrix(NamedTuple):
    config: Any
    tensors: dict[str, Tensor]
    rules: list[Any]  # (fewest rows, most rows, tile)
    columns: int
    input_dtype: torch.dtype

    def tile(self, rows: int) -> dict[str, Any]:
        return next(tile for fewest, most, tile in self.rules if fewest < rows <= most)


def check(job: Job) -> None:
    require_layer(job, [*_TYPES, *_WITH_FP8], VLLM_ACTIVATIONS)
    shape = job.shape
    sides = (shape.hidden_size, shape.up_block[1]), (shape.intermediate_size, shape.down_block[1])
    fits = all(depth % max(32, group) == 0 and not 0 < group < 16 for depth, group in sides)
    require(fits, "its tiles do not fit these sizes or scale groups")
    require(job.gpu.capability >= 80, "it needs an NVIDIA GPU from Ampere on")
    require(job.gpu.has_fp8 or job.format not in _WITH_FP8, "fp8 activations need fp8 units")
    require_package("humming", "Humming")
    require_package("vllm", "vLLM, whose sort and sum it runs between,")


def entries(job: Job, batch: Batch) -> Entries:
    """Humming picks tiles by rule. It is given only this token count's, to compile no other."""
    check(job)
    align = vllm_module("fused_moe.moe_align_block_size").moe_align_block_size
    weigh = vllm_module("fused_moe.moe_fused_mul_sum").moe_fused_mul_sum
    activations = vllm_module("quantization.utils.humming.activation")
    activation = activations.get_humming_activation(common.vllm_activation(job))
    forward, weights = import_module("humming.forward"), converted(batch, _convert)
    shape, x, expert_map = batch.shape, batch.calls[0].x, common.expert_map(batch)
    rows, local_rows = len(x) * shape.top_k, math.ceil(shape.local_rows(len(x)))
    tiles = [matrix.tile(local_rows) for matrix in weights[0]]
    heights = [tile["block_shape"][0] for tile in tiles]
    locks = x.new_zeros(job.gpu.multiprocessors * _LOCKS_PER_MULTIPROCESSOR, dtype=torch.int32)
    shared = {"locks": locks, "compute_config": _COMPUTE, "valid_shape_m": local_rows}
    # With a scatter index, the activation skips the rows of other ranks' experts.
    scatters = expert_map is not None and rows > 2 * job.gpu.multiprocessors

    def sort(ids: Tensor, height: int, scatter: bool = False) -> tuple[Tensor, ...]:
        options = {"ignore_invalid_experts": True, "return_scatter_idx": scatter}
        return align(ids, height, shape.total_experts, expert_map, **options)

    def multiply(
        matrix: _Matrix, tile: Any, inputs: Tensor, top_k: int, plan: Any, scales: Any = None
    ) -> Tensor:
        """If the matrix takes fp8 and `inputs` have 16 bits, Humming quantises them first."""
        out = x.new_empty(rows, matrix.columns)
        forward.humming_forward(
            matrix.config,
            inputs=inputs,
            input_scale=scales,
            outputs=out,
            top_k=top_k,
            tuning_config=json.dumps([[0, 2**30, tile]]),
            **dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), plan, strict=False)),
            **matrix.tensors,
            **shared,
        )
        return out

    def run(index: int) -> Tensor:
        (ids, topk_weights), (gate_up, down) = batch.calls[index].routing, weights[index]
        first = sort(ids, heights[0], scatters)
        second = first if heights[0] == heights[1] else sort(ids, heights[1])
        hidden, by_group, by_token = forward.may_process_input(
            down.config,
            inputs=multiply(gate_up, tiles[0], x, shape.top_k, first),
            outputs=x.new_empty(rows, shape.intermediate_size, dtype=down.input_dtype),
            **({"layout": "scatter", "scatter_idx": first[3]} if scatters else {}),
            **activation,
        )
        scales = by_token if by_group is None else by_group
        parts, out = multiply(down, tiles[1], hidden, 1, second, scales), torch.empty_like(x)
        weigh(parts.view(*ids.shape, -1), topk_weights, out, ids, expert_map)
        return out

    return {", ".join("x".join(map(str, tile["block_shape"])) for tile in tiles): run}


def _convert(call: Call) -> tuple[_Matrix, _Matrix]:
    gate_up = call.experts.gate_up
    assert gate_up.scales is not None
    values, scales = (common.in_vllm_order(t, call) for t in (gate_up.values, gate_up.scales))
    gate_up, group = gate_up._replace(values=values, scales=scales), _input_group(call.experts.down)
    return _matrix(gate_up, group), _matrix(call.experts.down, group)


def _input_group(down: Projection) -> int | None:
    """How many fp8 activations share a scale, where 0 is a whole token; None for 16 bits.

    vLLM gives Humming groups of 128 beside mxfp4 weights, and whole tokens beside int4 weights.
    """
    if down.format.name not in _WITH_FP8:
        return None
    whole = all(size % _FP8_GROUP == 0 for size in down.shape[1:])
    return _FP8_GROUP if down.format.name == "mxfp4_a8" and whole else 0


def _matrix(weights: Projection, input_group: int | None) -> _Matrix:
    (experts, columns, depth), scales = weights.shape, weights.scales
    assert scales is not None
    dtypes = import_module("humming.dtypes")
    schemas, types = import_module("humming.schema"), _TYPES[source_of(weights.format.name)[1]]
    value_type, scale_type = (getattr(dtypes, name) for name in types)
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    elif scale_type == dtypes.bfloat16:
        scales = scales.bfloat16()
    tensors = {"weight": common.unsigned_codes(weights.values), "weight_scale": scales.clone()}
    if weights.global_scales is not None:
        tensors["weight_scale_2"] = weights.global_scales.flatten()
    schema = schemas.HummingWeightSchema(
        b_dtype=value_type,
        bs_dtype=scale_type,
        weight_scale_group_size=weights.block[1],
        weight_scale_2_type=None if weights.global_scales is None else "tensor",
    )
    inputs, input_dtype = None, torch.bfloat16
    if input_group is not None:
        input_dtype = torch.float8_e4m3fn
        inputs = schemas.HummingInputSchema(
            a_dtype=dtypes.float8e4m3,
            input_scale_group_size=input_group,
            input_scale_dtype=dtypes.float32,
            input_quant_mode="dynamic_group" if input_group else "dynamic_token",
        )
    config, tensors = import_module("humming.transform").prepare_and_transform_humming_tensors(
        tensors,
        columns,
        depth,
        schema,
        input_schema=inputs,
        num_experts=experts,
        pad_n_to_multiple=256,  # as vLLM pads
        pad_k_to_multiple=128,
        torch_dtype=torch.bfloat16,
        device=scales.device,
    )
    indexed = import_module("humming.config").GemmType.INDEXED
    rules = import_module("humming.tune").get_heuristics_config(config, gemm_type=indexed)
    return _Matrix(config, tensors, rules, columns, input_dtype)
