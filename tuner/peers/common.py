"""What both servers' Triton kernels need in order to run: tiles, weights and modules."""

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
from torch import Tensor

from moe.formats.weight import QuantizedWeight, Weight, as_projection
from moe.tables.server_files import OPTION_KEYS, TILE_KEYS, tile_of
from moe.tables.server_names import Server
from moe.tiles.gpu import Gpu
from moe.tiles.shape import Shape
from moe.tiles.tile import Tile
from tuner.errors import TunerError
from tuner.peers.formats import SERVER_FORMATS

Biases = tuple[Tensor | None, Tensor | None]  # of gate_up and of down
ACTIVATIONS = ("swiglu", "geglu", "relu2", "swiglu_clamped")  # that are passed to the servers


class ServerError(TunerError, ImportError):
    """The server is not installed, or is not as the tuner knows it."""


@dataclass(frozen=True)
class ServerTile(Tile):
    """One entry of a server's file. It serves both GEMMs."""

    options: tuple = ()  # further (key, value) pairs, such as AMD's compiler options

    def to_json(self) -> dict[str, Any]:
        return dict(zip(TILE_KEYS, settings(self), strict=True)) | dict(self.options)

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "ServerTile":
        values: Any = settings(tile_of(entry))
        # No kernel splits K, and SGLang refuses the key.
        kept = [key for key in OPTION_KEYS if key in entry and key != "SPLIT_K"]
        return cls(*values, options=tuple((key, entry[key]) for key in kept))  # type: ignore[misc]

    def within_scale(self, served: Shape) -> "ServerTile":
        """Clamp BLOCK_SIZE_K to the scale block, as vLLM does. SGLang would give wrong numbers."""
        if not SERVER_FORMATS[served.format].block_scaled:
            return self
        return replace(self, block_k=min(self.block_k, served.up_block[1]))

    def __str__(self) -> str:
        words = ["{}x{}x{} g{} w{} s{}".format(*settings(self))]
        return " ".join(words + [f"{key}={value}" for key, value in self.options])


def settings(tile: Tile) -> tuple[int, int, int, int, int, int]:
    """The six numbers that the servers take from a tile."""
    return tile.block_m, tile.block_n, tile.block_k, tile.group_m, tile.num_warps, tile.num_stages


def is_installed(server: Server) -> bool:
    return find_spec(server.package) is not None


def installed_version(server: Server) -> str:
    try:
        return metadata.version(server.package)
    except metadata.PackageNotFoundError:  # run from a source tree
        return "of unknown version"


def require(server: Server) -> None:
    if not is_installed(server):
        raise ServerError(
            f"timing {server.title}'s kernel needs it installed: pip install {server.package}. "
            "mode=plan, replay= and prediction for another GPU work without it"
        )


def import_from(server: Server, module: str, *names: str) -> Any:
    """A module of the installed server, checked to have `names`."""
    require(server)
    if not torch.cuda.is_available():
        # With no driver, vLLM replaces Triton by a stub unless this marks the GPUs as hidden.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with entry_points(server):
        found = importlib.import_module(f"{server.package}.{module}")
        for name in names:
            getattr(found, name)
    return found


@contextmanager
def entry_points(server: Server) -> Iterator[None]:
    """Turn a missing module, name or argument into a message that names the release tested."""
    try:
        yield
    except ServerError:
        raise
    except (ImportError, AttributeError, TypeError) as error:
        raise ServerError(
            f"the tuner cannot call {server.title} {installed_version(server)} "
            f"({' '.join(str(error).split())}). It was tested with {server.title} {server.tested}: "
            f"pip install {server.package}=={server.tested}"
        ) from error


class ServerWeights:
    """One rank's weights, with scales as the server's loader would lay them out."""

    def __init__(
        self,
        server: Server,
        gate_up: Weight,
        down: Weight,
        activation: str,
        dtype: torch.dtype,
        biases: Biases,
    ) -> None:
        first, second = as_projection(gate_up), as_projection(down)
        experts, hidden, inner = second.shape
        gated, format = first.shape[1] != inner, first.format.name
        self.shape = server.served(
            Shape(hidden, inner, experts, experts, 1, gated, format, first.block, second.block)
        )
        if self.shape.intermediate_size != inner:
            raise ValueError(f"{server.title} pads an fp8 shard of {inner}: use a multiple of 32")
        self.format = SERVER_FORMATS[format]
        if self.format.grouped and biases[0] is not None:
            raise ValueError(f"{server.title}'s {format} kernel takes no bias: use another dtype")
        self.values, self.biases = [first.values, second.values], list(biases)
        if format == "int8":  # That kernel takes unsigned bytes, and subtracts 128.
            self.values = [values.view(torch.uint8) ^ 128 for values in self.values]
        blocks = self.shape.up_block, self.shape.down_block
        self.scales = [
            _scales(server, weight, block, dtype)
            for weight, block in zip((gate_up, down), blocks, strict=True)
        ]
        self.input_scales = [getattr(weight, "input_scale", None) for weight in (gate_up, down)]
        self.blocks = [self.format.block_shape(block) for block in blocks]
        if activation == "swiglu_clamped":
            self._interleave(server)

    def _interleave(self, server: Server) -> None:
        """The servers' gpt-oss activation takes gate and up rows that alternate."""
        if self.format.block_scaled:
            raise ValueError(f"{server.title} has no block fp8 path for swiglu_clamped")
        everything: list[list[Any]] = [self.values, self.scales, self.biases]
        for tensors in everything:
            rows = tensors[0]
            if rows is not None and rows.dim() > 1:
                tensors[0] = rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


class ServerExperts(ABC):
    """One rank's experts on a server's kernel. They are the first of `total_experts`."""

    server: ClassVar[Server]

    def __init__(
        self,
        gate_up: Weight,
        down: Weight,
        activation: str,
        total_experts: int,
        dtype: torch.dtype = torch.bfloat16,
        biases: Biases = (None, None),
    ) -> None:
        if activation not in ACTIVATIONS:
            raise ValueError(f"{self.server.title} is timed with one of {', '.join(ACTIVATIONS)}")
        self.weights = ServerWeights(self.server, gate_up, down, activation, dtype, biases)
        self.format = self.weights.format
        self._configure(activation, total_experts)

    @abstractmethod
    def _configure(self, activation: str, total_experts: int) -> None:
        """Load the server, and build the arguments that all calls share."""

    @abstractmethod
    def __call__(self, x: Tensor, ids: Tensor, topk_weights: Tensor, tile: ServerTile) -> Tensor:
        """[T, H] -> [T, H]."""

    @abstractmethod
    def file_name(self) -> str:
        """The name that the server itself asks for, on the GPU present."""

    @abstractmethod
    def own_entry(self, tokens: int, top_k: int) -> dict[str, Any]:
        """What the server runs with no folder of the user's: its shipped file, or else its rule."""

    @abstractmethod
    def compile(
        self, x: Tensor, ids: Tensor, topk_weights: Tensor, tile: ServerTile, gpu: Gpu
    ) -> None:
        """Launch a call's Triton kernels on meta tensors, as on `gpu`, and nothing else."""


def _scales(server: Server, weight: Weight, block: tuple[int, int], dtype: torch.dtype) -> Any:
    if not isinstance(weight, QuantizedWeight):
        return None
    scales, format = weight.scales, SERVER_FORMATS[weight.format]
    if getattr(weight, "zeros", None) is not None:
        raise ValueError(f"zero points are not passed to {server.title}: use symmetric weights")
    if format.scales in ("block", "group"):
        scales = weight.refine_scales(block).scales
        return scales.to(dtype if format.grouped else torch.float32).contiguous()
    if scales.shape[2] > 1 or (format.scales == "matrix" and scales.shape[1] > 1):
        raise ValueError(
            f"{server.title} has no {format.name} path for scales {list(scales.shape)}"
        )
    return scales.float().flatten() if format.scales == "matrix" else scales.float()


def meta_quantize(x: Tensor, dtype: torch.dtype, depth: int, per_token: bool) -> tuple[Tensor, ...]:
    """Empty fp8 activations and scales, with the shapes that both servers' quantisers give."""
    shape = (len(x), x.shape[1] // depth) if depth else (len(x), 1) if per_token else (1,)
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(shape, dtype=torch.float32)
