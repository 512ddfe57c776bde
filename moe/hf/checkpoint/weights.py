"""Reads experts' matrices, cuts this rank's part out of each, and stacks them as the layer does."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moe.formats.scale_checks import shared_input_scale
from moe.formats.weight import QuantizedWeight, Weight, as_projection, map_weight, shard
from moe.hf.checkpoint import decoders
from moe.hf.checkpoint.layouts import Expert, StoredMatrix
from moe.hf.checkpoint.rules import Rules
from moe.hf.checkpoint.schemes import choose_decoder
from moe.hf.checkpoint.tensors import Checkpoint

Projections = dict[str, Weight]  # gate_up and down, and their biases if there are any


@dataclass(frozen=True)
class Reader:
    checkpoint: Checkpoint
    rules: Rules | None
    hidden_size: int
    intermediate_size: int  # before it is split
    tp_rank: int
    tp_size: int
    interleaved: bool  # rows alternate gate, up
    biased: bool

    def read(self, expert: Expert) -> Projections:
        """This rank's part of one expert, with E = 1."""
        weights: dict[str, Weight] = {}
        biases: dict[str, Weight] = {}
        for matrix in expert:
            weight, bias = self._decode(matrix)
            for index, run in enumerate(matrix.holds):
                weights[run] = self._cut(weight, matrix, index)
                if bias is not None:
                    biases[run] = bias if run == "down" else self._cut(bias, matrix, index)
        found = {}
        for ending, runs in (("", weights), ("_bias", biases)):
            if first := [runs[run] for run in ("gate", "up") if run in runs]:
                found[f"gate_up{ending}"] = _join(first)
            if "down" in runs:
                found[f"down{ending}"] = runs["down"]
        return found

    def decoder(self, matrix: StoredMatrix) -> decoders.Decoder | None:
        """None for a matrix of floats: quantisers skip some, whatever their config says."""
        parts = matrix.parts.keys() - {"bias", "input_scale"}
        packed = parts != {"weight"} or (
            self.checkpoint.dtype(matrix.parts["weight"]) not in decoders.FLOATS
        )
        if self.rules is None and packed:
            raise ValueError(
                f"{matrix.name} is quantised (it has {', '.join(sorted(parts))}), but the config "
                "has no quantization_config to say how: use the config.json that came with it"
            )
        decoder = choose_decoder(self.rules, matrix.name, packed) if self.rules else None
        return decoder if packed else None

    def input_scale(self, matrices: Iterable[StoredMatrix]) -> Tensor | None:
        """One static scale: the kernels quantise a token once, for all of its experts."""
        matrices = list(matrices)
        if self.decoder(matrices[0]) != decoders.Fp8Tensor(static=True):
            return None
        if lacking := [matrix.name for matrix in matrices if "input_scale" not in matrix.parts]:
            raise ValueError(
                f"{lacking[0]} has no input_scale, which static fp8 needs: if the checkpoint is "
                'dynamic, set activation_scheme to "dynamic" in its config'
            )
        names = {matrix.parts["input_scale"] for matrix in matrices}
        scales = torch.cat([self.checkpoint.read(name).float().flatten() for name in names])
        return shared if (shared := shared_input_scale(scales)) > 0 else None

    def has_groups(self, matrix: StoredMatrix) -> bool:
        """Whether the unsplit matrix has several scales a row."""
        weight = self._decode(matrix)[0]
        return isinstance(weight, QuantizedWeight) and weight.scales.shape[2] > 1

    def _decode(self, matrix: StoredMatrix) -> tuple[Weight, Tensor | None]:
        rows, depth = self.intermediate_size * len(matrix.holds), self.hidden_size
        if matrix.holds == ("down",):
            rows, depth = depth, rows
        parts = {part: name for part, name in matrix.parts.items() if part != "input_scale"}
        tensors = {part: self._tensor(name, matrix) for part, name in parts.items()}
        stored = decoders.MatrixTensors(matrix.name, rows, depth, tensors)
        bias = stored.take("bias", decoders.FLOATS, 1, rows) if "bias" in tensors else None
        if bias is not None and not self.biased and not bias.any():
            bias = None  # AutoGPTQ gives every matrix a bias of zeros.
        weight = (self.decoder(matrix) or decoders.plain)(stored)
        if tensors:
            raise ValueError(
                f"{matrix.name} has {', '.join(tensors)}, which its quantization_config does not "
                "account for: check that config.json belongs to these weights"
            )
        return weight, bias

    def _tensor(self, name: str, matrix: StoredMatrix) -> Tensor:
        if matrix.expert is None or math.prod(self.checkpoint.shape(name)) == 1:
            return self.checkpoint.read(name)
        tensor = self.checkpoint.read(name, matrix.expert)
        return tensor.T if matrix.transposed and tensor.dim() == 2 else tensor

    def _cut(self, weight: Weight, matrix: StoredMatrix, run: int) -> Weight:
        """This rank's part of one of the matrix's runs of rows."""
        rank, ranks, runs = self.tp_rank, self.tp_size, len(matrix.holds)
        if matrix.holds == ("down",):
            return _shard(weight, 2, rank, ranks)
        if not (self.interleaved and runs == 2):
            return _shard(weight, 1, run * ranks + rank, runs * ranks)
        weight = _shard(weight, 1, rank, ranks)
        if any(t.shape[1] not in (1, weight.shape[1]) for t in _tensors(weight).values()):
            raise ValueError(
                f"{matrix.name} alternates gate and up rows under block scales, which is not "
                "supported: use a checkpoint with scales per row"
            )
        return map_weight(lambda tensor: tensor[:, min(run, tensor.shape[1] - 1) :: 2], weight)


def stack(
    experts: Iterable[Projections], count: int, device: torch.device, dtype: torch.dtype
) -> Projections:
    """Copy the experts to `device` one at a time, so that the host never holds the layer."""

    def allocate(weight: Weight) -> Weight:
        cast = dtype if isinstance(weight, Tensor) else None
        return map_weight(
            lambda t: t.new_empty(count, *t.shape[1:], dtype=cast, device=device), weight
        )

    stacked: Projections = {}
    for index, expert in enumerate(experts):
        stacked = stacked or {name: allocate(weight) for name, weight in expert.items()}
        _check_alike([stacked, expert], lambda weights: {n: _kind(w) for n, w in weights.items()})
        for name, weight in expert.items():
            for field, tensor in _tensors(weight).items():
                _tensors(stacked[name])[field][index] = tensor[0]
    return {name: _without_idle_zeros(weight) for name, weight in stacked.items()}


def _join(runs: Sequence[Weight]) -> Weight:
    """Gate rows, then up rows."""
    _check_alike(runs, _kind)
    if len(runs) == 1:
        return runs[0]
    return map_weight(lambda *tensors: torch.cat(tensors, 1), *map(_on_whole_blocks, runs))


def _on_whole_blocks(weight: Weight) -> Weight:
    """Where the last block of rows is partial, repeat the scales onto a finer one that is not."""
    if isinstance(weight, Tensor):
        return weight
    rows, block = weight.shape[1], as_projection(weight).block[0]
    return weight.refine_scales((math.gcd(rows, block), 0)) if block else weight


def _without_idle_zeros(weight: Weight) -> Weight:
    """Symmetric GPTQ stores zero points of 8, which the kernels need not load."""
    if (
        isinstance(weight, QuantizedWeight)
        and weight.zeros is not None
        and (weight.zeros == 8).all()
    ):
        return replace(weight, zeros=None)
    return weight


def _shard(weight: Weight, dim: int, rank: int, ranks: int) -> Weight:
    if ranks == 1:
        return weight
    if isinstance(weight, Tensor):
        return shard(weight, dim, rank, ranks)
    return weight.shard(dim, rank, ranks)


def _tensors(weight: Weight) -> dict[str, Tensor]:
    return {"values": weight} if isinstance(weight, Tensor) else weight.tensors()


def _kind(weight: Weight) -> str:
    if isinstance(weight, Tensor):
        return "unquantised"
    tensors = (f"{name} {t.dtype} {list(t.shape[1:])}" for name, t in weight.tensors().items())
    return f"{weight.format} ({', '.join(tensors)})"


def _check_alike(items: Sequence[Any], describe: Callable[[Any], object]) -> None:
    first, last = describe(items[0]), describe(items[-1])
    if first != last:
        raise ValueError(
            f"the layer's experts mix {first} and {last}, which is not supported: use a checkpoint "
            "that quantises all of them alike"
        )
