"""A tile: how one GEMM is cut up, and which kernel runs it."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from functools import cached_property
from typing import Any

from moe.tiles.gpu import Gpu
from moe.tiles.kinds import KINDS
from moe.tiles.kinds.base import KernelKind

KERNELS = tuple(KINDS)
CACHE_MODIFIERS = ("", ".ca", ".cg")
EVICTION_POLICIES = ("", "evict_first", "evict_last")

# Well above any tile that is worth running. A table may hold more, and then the default runs.
_LARGEST = {
    "block_m": 1024,
    "block_n": 1024,
    "block_k": 32768,
    "group_m": 1024,
    "num_stages": 32,
    "persistent": 64,
}
_MOST_THREADS = 1024  # A program can have this many threads.
_MOST_ELEMENTS = 2**20  # Triton allows a tensor this many elements.

_JSON_KEYS = {
    "block_m": "BLOCK_SIZE_M",
    "block_n": "BLOCK_SIZE_N",
    "block_k": "BLOCK_SIZE_K",
    "group_m": "GROUP_SIZE_M",
    "tma": "USE_TMA",
}


@dataclass(frozen=True)
class Tile:
    """One program multiplies `block_m` rows by `block_n` weight rows, over `block_k` of K a step.

    With a gated activation, `block_n` counts gate and up rows together.
    """

    block_m: int
    block_n: int
    block_k: int
    group_m: int = 1  # row blocks that run side by side and share weights in L2
    num_warps: int = 4
    num_stages: int = 3
    kernel: str = "grouped"
    swap: bool = False  # weights take the wide side of the matrix instruction
    tma: bool = False  # load through tensor descriptors where the layout allows
    persistent: int = 0  # programs per SM; 0 starts one for each tile
    flatten: bool = False  # pipeline across a persistent program's tiles
    widen: bool = False  # dequantise in registers, and leave the activations in 16 bits
    cache_modifier: str = ""  # This and the eviction policy apply to the loads of weights.
    eviction_policy: str = ""
    specialize: bool = False  # the compiler gives loading and multiplying warps of their own
    dot_scaled: bool = False  # `tl.dot_scaled` takes the packed weights and their scales
    by_chunk: bool = False  # `vector`: each thread loads the activations of its own weights

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if type(value) is not field.type:
                raise ValueError(f"{_key(field.name)}={value!r}: expected {field.type.__name__}")  # type: ignore[union-attr]
        for name in ("block_m", "block_n", "block_k", "num_warps"):
            value = getattr(self, name)
            if value < 1 or value & (value - 1):
                raise ValueError(f"{_key(name)}={value}: use a power of two")
        for name, least in (("group_m", 1), ("num_stages", 1), ("persistent", 0)):
            if getattr(self, name) < least:
                raise ValueError(f"{_key(name)}={getattr(self, name)}: use {least} or more")
        for name, choices in (
            ("kernel", KERNELS),
            ("cache_modifier", CACHE_MODIFIERS),
            ("eviction_policy", EVICTION_POLICIES),
        ):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name}={getattr(self, name)!r}: use one of {choices}")
        if self.cache_modifier and self.eviction_policy:
            raise ValueError(
                f"cache_modifier={self.cache_modifier!r} with eviction_policy="
                f"{self.eviction_policy!r}: ptxas refuses the pair, so keep one"
            )
        for name in ("specialize", "dot_scaled"):
            if getattr(self, name) and self.kernel != "blackwell":
                raise ValueError(f"{name} with kernel={self.kernel!r}: use kernel='blackwell'")

    def out_of_range(self, gpu: Gpu) -> str | None:
        """Which setting is too large for any kernel on `gpu`, or None."""
        most = _LARGEST | {"num_warps": _MOST_THREADS // gpu.warp_size}
        for name, largest in most.items():
            if (value := getattr(self, name)) > largest:
                return f"{_key(name)}={value} is out of range: use at most {largest}"
        held = self.block_n * self.block_k * (1 if self.kind.matrix_units else self.block_m)
        if held > _MOST_ELEMENTS:
            return f"a step holds {held} weights: use blocks of at most {_MOST_ELEMENTS}"
        return None

    @property
    def kind(self) -> KernelKind:
        return KINDS[self.kernel]

    @property
    def sorts(self) -> bool:
        return self.kind.sorts

    @property
    def quantizes_activations(self) -> bool:
        """Whether it quantises the activations, if the format states fp8 ones."""
        return self.kind.matrix_units and not self.widen

    @property
    def variety(self) -> tuple[object, ...]:
        """The cost model errs alike on tiles of one variety, so a search tries some of each."""
        overlaps = self.specialize and self.flatten
        return self.kernel, self.swap, self.widen, self.specialize, overlaps, self.dot_scaled

    @cached_property
    def compiled(self) -> "Tile":
        """This tile without its launch-time settings: equal values share one binary."""
        return replace(self, group_m=1, persistent=0)

    def to_json(self) -> dict[str, Any]:
        """vLLM's six keys, then whatever differs from its default."""
        return {
            _key(field.name): getattr(self, field.name)
            for index, field in enumerate(fields(self))
            if index < 6 or getattr(self, field.name) != field.default
        }

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Tile":
        if not isinstance(entry, Mapping):
            raise ValueError(f"{entry!r} is no tile: expected an object with BLOCK_SIZE_M")
        known = {_key(field.name): field for field in fields(cls)}
        for key in entry:
            if key not in known:
                raise ValueError(f"unknown key {key!r}: use {', '.join(known)}")
        for key, field in known.items():
            if field.default is MISSING and key not in entry:
                raise ValueError(f"{key} is missing: add it")
        return cls(**{known[key].name: value for key, value in entry.items()})

    def __str__(self) -> str:
        words = [self.kernel, f"{self.block_m}x{self.block_n}x{self.block_k}"]
        words += [f"g{self.group_m}", f"w{self.num_warps}", f"s{self.num_stages}"]
        words += [f"p{self.persistent}"] if self.persistent else []
        words += [field.name for field in fields(self) if getattr(self, field.name) is True]
        return " ".join(filter(None, [*words, self.cache_modifier, self.eviction_policy]))


Tiles = Mapping[str, Tile]  # one tile for each GEMM of a pass, by the GEMM's name


def _key(name: str) -> str:
    return _JSON_KEYS.get(name, name)
