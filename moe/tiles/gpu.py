"""What the kernels and the cost model need to know about a GPU."""

from dataclasses import dataclass
from functools import cache

import torch

# Dense 16-bit FLOP per clock and multiprocessor, with fp32 accumulation.
_FLOP_PER_CLOCK = {
    "sm_80": 2048,
    "sm_90": 4096,
    "sm_100": 8192,
    "sm_103": 8192,
    "gfx942": 2048,
    "gfx950": 4096,
}
_OTHER_FLOP_PER_CLOCK = 1024
# The H20 is a Hopper chip with a quarter of the matrix rate, which no device query reveals.
_H20_FLOP_PER_CLOCK = 1024
_SUSTAINED_CLOCK = 0.92  # Datasheet matrix rates assume this share of the highest clock.
_MI300_LAST_LEVEL_CACHE = 256 * 2**20  # torch reports one die's L2 only.


@dataclass(frozen=True)
class Gpu:
    """A GPU, present or not. Rates are datasheet peaks."""

    name: str
    arch: str  # "sm_90", "gfx942"
    multiprocessors: int
    shared_memory: int  # bytes one program may use
    cache_bytes: int  # the last-level cache
    tb_per_s: float
    tflops: float  # dense bf16; fp8 units double it

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability times ten; 0 for other makers."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def warp_size(self) -> int:
        return 64 if self.is_amd else 32

    @property
    def has_fp8(self) -> bool:
        """Whether the matrix units multiply fp8."""
        return self.capability >= 89 or self.arch in ("gfx942", "gfx950")

    @property
    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fnuz if self.arch == "gfx942" else torch.float8_e4m3fn

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90 or self == INTERPRETER

    @property
    def has_tensor_memory(self) -> bool:
        """Whether it has the tcgen05 instructions. sm_120 and sm_121, also Blackwell, do not."""
        return self.capability in range(100, 120)

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @staticmethod
    def of(device: torch.device) -> "Gpu":
        """The GPU behind a device; for the CPU, a stand-in for Triton's interpreter."""
        if device.type != "cuda":
            return INTERPRETER
        return _query(torch.cuda.current_device() if device.index is None else device.index)


INTERPRETER = Gpu("interpreter", "cpu", 4, 232448, 2**20, 0.1, 30.0)


@cache
def _query(index: int) -> Gpu:
    from triton.runtime import driver

    device = torch.cuda.get_device_properties(index)
    limits = driver.active.utils.get_device_properties(index)
    amd = torch.version.hip is not None
    arch = device.gcnArchName.split(":")[0] if amd else f"sm_{device.major}{device.minor}"
    flop = _FLOP_PER_CLOCK.get(arch, _OTHER_FLOP_PER_CLOCK)
    if "H20" in device.name.replace("-", " ").split():
        flop = _H20_FLOP_PER_CLOCK
    hertz = limits["sm_clock_rate"] * 1e3 * _SUSTAINED_CLOCK
    transfers = 2 * limits["mem_clock_rate"] * 1e3
    return Gpu(
        name=device.name,
        arch=arch,
        multiprocessors=device.multi_processor_count,
        shared_memory=limits["max_shared_mem"],
        cache_bytes=_MI300_LAST_LEVEL_CACHE if arch == "gfx942" else device.L2_cache_size,
        # Some unified-memory devices report no memory clock.
        tb_per_s=transfers * limits["mem_bus_width"] / 8e12 or 1.0,
        tflops=device.multi_processor_count * flop * hertz / 1e12,
    )
