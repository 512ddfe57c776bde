"""What the layer's parts share: tensors that may be split, their first values and state dicts."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe.distributed.groups import Split
from moe.distributed.shards import Cuts, Shard, pieces, unwrap, whole_shape
from moe.formats.weight import shard


class SplitModule(nn.Module):
    """Holds this rank's part of each tensor as an ordinary parameter or buffer.

    Its buffers follow it from device to device, but never change their dtype.
    """

    def __init__(self, split: Split) -> None:
        super().__init__()
        self.split = split

    def cuts(self, name: str) -> Cuts:
        """How the tensor `name` is split; nothing if every rank holds it all."""
        return ()

    def add_parameter(self, name: str, shape: tuple[int, ...] | None, **factory: Any) -> None:
        parameter = None if shape is None else nn.Parameter(torch.empty(shape, **factory))
        self.register_parameter(name, parameter)

    def reset_parameters(self) -> None:
        """Weights as `nn.Linear` draws them, and zero biases. The split changes no value."""
        for name, parameter in self.named_parameters(recurse=False):
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.dim() > 1 and not parameter.is_meta:
                seed = torch.randint(2**62, (1,), device="cpu")
                if self.split.tp_size * self.split.ep_size > 1:
                    seed = self.split.tp.first(self.split.ep.first(seed.to(parameter.device)))
                _draw(parameter, self.cuts(name), int(seed))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_buffers(tensor: Tensor) -> Tensor:
            if any(tensor is buffer for buffer in self._buffers.values()):
                probe = fn(tensor.new_empty(0))
                if probe.dtype != tensor.dtype:
                    return tensor.to(probe.device)
            return fn(tensor)

        return super()._apply(keeping_buffers, recurse)

    def _stored(self) -> dict[str, Tensor]:
        return {n: t for n, t in (self._parameters | self._buffers).items() if t is not None}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._stored():
            if (cuts := self.cuts(name)) and not keep_vars:
                destination[prefix + name] = Shard(destination[prefix + name], cuts)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """Takes this rank's tensors, or whole ones."""
        for name, tensor in self._stored().items():
            if (key := prefix + name) in state_dict:
                value = unwrap(state_dict[key], cuts := self.cuts(name), key)
                if isinstance(value, Tensor) and value.shape == whole_shape(tensor.shape, cuts):
                    for cut in cuts:
                        value = shard(value, *cut)
                state_dict[key] = value
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _draw(weight: Tensor, cuts: Cuts, seed: int) -> None:
    """Each matrix is drawn whole from a seed of its own, so that ranks can take their parts."""
    rows, depth = whole_shape(weight.shape, cuts)[-2:]
    generator = torch.Generator(weight.device)
    matrix = torch.empty(rows, depth, device=weight.device, dtype=torch.float32)
    for (*experts, row, column), view in pieces(weight, cuts):
        for index, part in enumerate(view if experts else [view], sum(experts)):
            generator.manual_seed(seed + index)
            matrix.uniform_(-(depth**-0.5), depth**-0.5, generator=generator)
            part.copy_(matrix[row:, column:][: part.shape[0], : part.shape[1]])


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name}={value!r}: use a whole number, at least {least}")


def check_number(name: str, value: object, least: float = -math.inf) -> None:
    if not isinstance(value, int | float) or not math.isfinite(value) or value < least:
        bound = "" if least == -math.inf else f", at least {least}"
        raise ValueError(f"{name}={value!r}: use a finite number{bound}")


def divide(name: str, value: int, ranks: int, over: str) -> int:
    if value % ranks:
        raise ValueError(
            f"{name}={value} does not split over {ranks} {over}: use a number that divides it"
        )
    return value // ranks
