"""What the layer's parts share: tensors that may be split, their first values and state dicts."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from moe.distributed import gradients, optimizers, planners, shards, wrappers
from moe.distributed.groups import Group, Split
from moe.distributed.layouts import split_modules
from moe.distributed.shards import Cuts, Shard, own_part, pieces, shape_of, whole_shape


class SplitModule(nn.Module):
    """Holds this rank's part of each tensor as an ordinary parameter or buffer.

    Its buffers follow it from device to device, but never change their dtype.
    """

    def __init__(self, split: Split) -> None:
        super().__init__()
        self.split = split
        self.batch_invariant = False
        self.replicas: Group | None = None  # The group that `prepare_for_ddp` was given.
        # FSDP2's sharded parameters, which the optimiser holds even while the module does not.
        self.sharded: dict[str, Tensor] = {}
        self._checked_meshes: set[tuple[str, int]] = set()
        _watch(self)

    def cuts(self, name: str) -> Cuts:
        """How the tensor `name` is split; nothing if every rank holds it all."""
        return ()

    def cut_by(self, name: str) -> list[Group]:
        """The group of ranks over which each of `cuts(name)` runs."""
        return [self.split.tp for _ in self.cuts(name)]

    def stored(self) -> dict[str, Tensor]:
        """Its own parameters, and the buffers that are saved with them."""
        return saved_tensors(self)

    def gather(self, name: str) -> Tensor:
        """The whole of a parameter. All ranks that hold a part of it call this together."""
        tensor = self.mark(name, getattr(self, name).detach())
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    def add_parameter(self, name: str, shape: tuple[int, ...] | None, **factory: Any) -> None:
        parameter = None if shape is None else nn.Parameter(torch.empty(shape, **factory))
        self.register_parameter(name, parameter)

    def reset_parameters(self) -> None:
        """Weights as `nn.Linear` draws them, and zero biases. The split changes no value."""
        for name, _ in self.named_parameters(recurse=False):
            self.reset_parameter(name)

    def reset_parameter(self, name: str) -> None:
        parameter = getattr(self, name)
        if name.endswith(("bias", "lora_b")):
            nn.init.zeros_(parameter)
        elif name == "norm":
            nn.init.ones_(parameter)
        elif not parameter.is_meta:
            self.draw(name, parameter)

    def draw(self, name: str, weight: Tensor) -> None:
        """Fill `weight` with this rank's part of new random values for the tensor `name`."""
        seed = torch.randint(2**62, (1,), device="cpu")
        if self.split.size > 1:
            seed = self.split.tp.first(self.split.ep.first(seed.to(weight.device)))
        _draw(weight, self.cuts(name), int(seed))

    def check_state(self, state: dict[str, Any], prefix: str = "") -> set[str]:
        """Raise an error unless this module can load `state`. The module does not change.

        Whole tensors in `state` are replaced by this rank's parts. Returns the keys that the module
        will have once it is loaded.
        """
        targets = self._targets(state, prefix)
        for name, target in targets.items():
            if (key := prefix + name) in state and state[key] is not target:
                part = own_part(state[key], target, self.cuts(name), key)
                found, shape = getattr(part, "shape", None), shape_of(target)
                if found not in (shape, target.shape):  # ZeRO-3 also saves its emptied parameters.
                    found = type(part).__name__ if found is None else list(found)
                    raise RuntimeError(
                        f"size mismatch for {key}, which is {found} in the state dict and "
                        f"{list(shape)} here: build the layer with the saved one's sizes"
                    )
                state[key] = part
        return {prefix + name for name in targets}

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """FSDP2 passes through here as it takes a parameter, and again after every pass."""
        mesh = getattr(param, "device_mesh", None)
        if mesh is not None and (name, hash(mesh)) not in self._checked_meshes:
            wrappers.check_mesh(self, name, mesh)
            self._checked_meshes.add((name, hash(mesh)))
        if mesh is not None:
            self.sharded[name] = param  # type: ignore[assignment]
        super().register_parameter(name, param)

    def set_deepspeed_parallelism(self, *args: Any, **keywords: Any) -> None:
        """`deepspeed.initialize` calls this before it sends any parameter to another rank."""
        if self.split.size > 1:
            wrappers.check_deepspeed(self)

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 goes around `register_parameter` unless a module has its own `__setattr__`."""
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"sharded": {}} | state)
        self.split.tp.check_own()
        self.split.ep.check_own()
        _watch(self)

    def _replicate_for_data_parallel(self) -> Any:
        if self.split.size > 1:
            raise ValueError(
                "DataParallel's threads cannot share a split MoELayer: use one process a GPU, and "
                "DistributedDataParallel(moe.prepare_for_ddp(model))"
            )
        return super()._replicate_for_data_parallel()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_buffers(tensor: Tensor) -> Tensor:
            if any(tensor is buffer for buffer in self._buffers.values()):
                probe = fn(tensor.new_empty(0))
                if probe.dtype != tensor.dtype:
                    return tensor.to(probe.device)
            return fn(tensor)

        return super()._apply(keeping_buffers, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self.stored():
            destination[prefix + name] = self.mark(name, destination[prefix + name])

    def mark(self, name: str, tensor: Tensor) -> Tensor:
        """`tensor`, which is laid out as `name` is, in the form that a state dict holds."""
        cuts = self.cuts(name)
        return Shard(tensor, cuts, tuple(self.cut_by(name))) if cuts else tensor

    def _targets(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        """Tensors with the names and shapes that the module will have once `state` is loaded."""
        return self.stored()

    def _adopt(self, state: dict[str, Any], prefix: str) -> None:
        """Add or replace tensors so that `state`, which has been checked, can be copied in."""

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """Takes this rank's tensors, or whole ones."""
        self.check_state(state, prefix)
        self._adopt(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)


def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    # ZeRO-3 keeps the parameters in a dict of its own class, for which `|` loses them.
    tensors = (*module._parameters.items(), *module._buffers.items())
    unsaved = module._non_persistent_buffers_set
    return {name: t for name, t in tensors if t is not None and name not in unsaved}


def _watch(module: SplitModule) -> None:
    """From now on, torch's tools know which of the module's tensors are split."""
    if module.split.size > 1:
        _install_hooks()
        split_modules.add(module)


@cache
def _install_hooks() -> None:
    for tool in (gradients, optimizers, planners, shards, wrappers):
        tool.install()


def _draw(weight: Tensor, cuts: Cuts, seed: int) -> None:
    """Each matrix is drawn whole from a seed of its own, so that ranks can take their parts."""
    rows, columns = whole_shape(weight.shape, cuts)[-2:]
    generator = torch.Generator(weight.device)
    matrix = torch.empty(rows, columns, device=weight.device, dtype=torch.float32)
    for (*experts, row, column), view in pieces(weight, cuts):
        for index, part in enumerate(view if experts else [view], sum(experts)):
            generator.manual_seed(seed + index)
            matrix.uniform_(-(columns**-0.5), columns**-0.5, generator=generator)
            part.copy_(matrix[row:, column:][: part.shape[0], : part.shape[1]])


def check_uncast(name: str, buffer: Tensor, dtype: torch.dtype) -> None:
    """Some wrappers cast a module's buffers without going through `_apply`."""
    if buffer.dtype != dtype:
        raise ValueError(
            f"a MoELayer's {name} was cast to {buffer.dtype} and must stay {dtype}: load the layer "
            "again with load_state_dict(), and leave out FSDP's buffer_dtype, accelerate's dtype "
            "or whatever else cast or replaced it"
        )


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
