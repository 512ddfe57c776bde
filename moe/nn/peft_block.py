"""One `MoELayer` as the tensors that PEFT's file has for its block in transformers, and back."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moe.distributed.shards import whole_shape
from moe.inputs import LoRA
from moe.nn import peft_base
from moe.nn.layer import MoELayer
from moe.nn.peft_config import AdapterConfig, Release
from moe.nn.peft_families import (
    ALL_BLOCKS,
    find_block,
    interleaves,
    join,
    possible_blocks,
    weight_names,
)
from moe.nn.peft_layout import at_rank, from_peft, no_change, swaps, to_peft
from moe.nn.quantized_state import WEIGHTS
from moe.nn.routed_experts import FACTORS

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class NamedLayer:
    """A layer with its block's name, and with the arguments of `save_lora` or `load_lora`."""

    name: str
    layer: MoELayer
    model_type: str | None
    interleaved: bool | None

    def places(self) -> set[str]:
        """The modules of transformers' model that the layer stands for."""
        shared = [block.shared for block in ALL_BLOCKS] if self.layer.shared else []
        return {self.name, *(join(self.name, name) for name in shared)}

    def write_adapters(self, release: Release) -> Tensors:
        experts = self.layer.experts
        peft_base.check_gathered(experts, FACTORS)
        a, b, *down = (experts.gather(factor).cpu() for factor in FACTORS)
        swapped = swaps(release, possible_blocks(self.layer, self.model_type, self.interleaved)[0])
        b = _interleave(b) if self._interleaves() else b
        return to_peft(self._experts, LoRA(a, b, 1), LoRA(down[0], down[1], 1), swapped)

    def read_adapters(self, tensors: Tensors, config: AdapterConfig) -> Tensors:
        """The experts' state, or nothing. The tensors that it is made of leave `tensors`.

        A layer has one rank and one scale. A projection that the file leaves alone gets zeros.
        """
        experts = self.layer.experts
        shapes: Any = {
            name: tuple(whole_shape(shape, experts.cuts(own)))
            for name, own, shape in zip(
                weight_names(self.layer), WEIGHTS, experts.shapes, strict=True
            )
        }
        blocks = possible_blocks(self.layer, self.model_type, self.interleaved)
        adapters = from_peft(self._experts, tensors, config, shapes, blocks)
        if not (given := [adapter for adapter in adapters if adapter is not None]):
            return {}
        rank, scale = max(adapter.a.shape[1] for adapter in given), given[0].scale
        factors: list[Tensor] = []
        for adapter, shape in zip(adapters, shapes.values(), strict=True):
            factors += at_rank(adapter or no_change(shape, given[0]), rank, scale)[:2]
        if self._interleaves():
            factors[1] = _deinterleave(factors[1])
        alpha = torch.tensor(scale * rank, dtype=torch.float64, device="cpu")
        return dict(zip(FACTORS, factors, strict=True)) | {"lora_alpha": alpha}

    def write_trained(self) -> tuple[Tensors, list[str]]:
        """What has trained beside the adapters, and the `modules_to_save` that hold it."""
        values = {
            f"{part}.{name}": value
            for part, module in self._parts().items()
            for name, value in peft_base.trained_values(module, _base_tensors(module)).items()
        }
        if self.layer.experts.lora_rank and any(own.startswith("experts.") for own in values):
            raise ValueError(
                f"{self._experts} has weights or biases that train beside their adapters, which "
                "PEFT's folder cannot hold: save the layer's state_dict()"
            )
        block = find_block(self.model_type)
        names = block.names(self.layer) if block else {}
        if not values.keys() <= names.keys():
            # PEFT ignores tensors that it does not know, but raises for those that it misses.
            return {join(self.name, own): v for own, v in values.items()}, [self.name or "router"]
        tensors: Tensors = {}
        for own, value in values.items():
            parts = self._as_stored(own, value).chunk(len(names[own]))
            tensors |= {join(self.name, n): part for n, part in zip(names[own], parts, strict=True)}
        modules = {key.rpartition(".")[0] for key in tensors} - {self.name}
        if self.layer.experts.format:  # Only their biases are saved.
            modules.discard(self._experts)
        return tensors, sorted(modules)

    def read_trained(self, tensors: Tensors) -> dict[nn.Module, Tensors]:
        """Each part's new values. The tensors that they are made of leave `tensors`."""
        namings = [block.names(self.layer) for block in ALL_BLOCKS]
        found: dict[nn.Module, Tensors] = {}
        for part, module in self._parts().items():
            found[module] = {}
            for name in _base_tensors(module):
                own = f"{part}.{name}"
                if join(self.name, own) in tensors:
                    found[module][name] = tensors.pop(join(self.name, own))
                    continue
                if part == "experts" and find_block(self.model_type) is None:
                    continue  # How they are stored is not known.
                for names in namings:
                    keys = [join(self.name, key) for key in names.get(own, ())]
                    if keys and all(key in tensors for key in keys):
                        value = _join_rows(keys, [tensors.pop(key) for key in keys])
                        found[module][name] = self._as_held(own, value)
                        break
        return found

    @property
    def _experts(self) -> str:
        return join(self.name, "experts")

    def _parts(self) -> dict[str, nn.Module]:
        return {name: _unwrap(module) for name, module in self.layer.named_children()}

    def _interleaves(self) -> bool:
        return interleaves(self.layer, self.model_type, self.interleaved)

    def _is_transposed(self, own: str) -> bool:
        block = find_block(self.model_type)
        return own in ("experts.gate_up", "experts.down") and bool(block and block.transposed)

    def _as_stored(self, own: str, value: Tensor) -> Tensor:
        if own.startswith("experts.gate_up") and self._interleaves():
            value = _interleave(value)
        return value.mT if self._is_transposed(own) else value

    def _as_held(self, own: str, value: Tensor) -> Tensor:
        value = value.mT if self._is_transposed(own) else value
        if own.startswith("experts.gate_up") and self._interleaves():
            value = _deinterleave(value)
        return value


def _base_tensors(module: nn.Module) -> Tensors:
    return {name: t for name, t in peft_base.own_tensors(module).items() if name not in FACTORS}


def _unwrap(module: nn.Module) -> nn.Module:
    """A part may have been compiled or checkpointed by itself."""
    while not peft_base.own_tensors(module) and len(children := list(module.children())) == 1:
        module = children[0]
    return module


def _join_rows(keys: list[str], parts: list[Tensor]) -> Tensor:
    if len({part.shape for part in parts}) > 1:
        raise ValueError(f"{' and '.join(keys)} differ in shape: save the adapters again")
    return torch.cat(parts)


def _interleave(rows: Tensor) -> Tensor:
    """[E, gate rows then up rows, ...] -> [E, rows that alternate gate, up, ...]."""
    return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def _deinterleave(rows: Tensor) -> Tensor:
    return rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
