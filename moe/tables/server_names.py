"""The names under which vLLM and SGLang look for a tuned file."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from moe.tiles.shape import Shape

# The `dtype=` part of a name, for each format that the servers' Triton kernels have too.
DTYPES = {
    "bf16": "",
    "fp16": "",
    "fp32": "float32",
    "fp8": "fp8_w8a8",
    "fp8_tensor": "fp8_w8a8",
    "fp8_channel": "fp8_w8a8",
    "int8": "int8_w8a16",
    "int4": "int4_w4a16",
}
_GROUP = 128  # Most AWQ and GPTQ checkpoints have this group size.
_FP8_BLOCK = 128
_FINEST_FP8_BLOCK = 32  # It is the K of an fp8 matrix instruction.

NAME = re.compile(
    r"E=(?P<experts>\d{1,9}),N=(?P<size>\d{1,9}),device_name=(?P<device>[^,/\s]*?)"
    r"(?:,dtype=(?P<dtype>\w+?))?"
    r"(?:,block_shape=\[(?P<rows>\d{1,9}),(?P<space> ?)(?P<depth>\d{1,9})\])?"
    r"(?P<per_channel>,per_channel_quant=True)?(?:,backend=(?P<backend>\w+?))?"
    r"(?P<down>_down)?\.json"
)


@dataclass(frozen=True)
class Server:
    """One server's rules."""

    package: str
    title: str
    shipped_folder: str  # inside the package
    tested: str  # the release whose rules and entry points these are
    _served: Callable[[Shape], Shape]
    _name: Callable[[Shape, str], str]

    def served(self, shape: Shape) -> Shape:
        """One rank's experts as the server's kernel sees them."""
        if shape.format not in DTYPES:
            raise ValueError(
                f"{self.title}'s Triton kernel has no {shape.format} path, so no tuned file "
                f"applies: use target=moe, or dtype= one of {', '.join(DTYPES)}"
            )
        return self._served(shape)

    def file_name(self, shape: Shape, device: str) -> str:
        """The file that a rank with these experts asks for, on the device that torch names so."""
        return self._name(self.served(shape), device) + ".json"


def with_shared_expert(shape: Shape) -> Shape:
    """SGLang runs a shared expert as one more routed expert, which every token picks."""
    return replace(
        shape,
        num_experts=shape.num_experts + 1,
        total_experts=shape.total_experts + 1,
        top_k=shape.top_k + 1,
    )


def _stem(shape: Shape, size: int, device: str, comma: str) -> str:
    parts = [f"E={shape.num_experts}", f"N={size}", f"device_name={device}"]
    if dtype := DTYPES[shape.format]:
        parts.append(f"dtype={dtype}")
    if shape.format == "fp8":
        parts.append(f"block_shape=[{shape.up_block[0]}{comma}{shape.up_block[1]}]")
    return ",".join(parts)


def _with_one_group(shape: Shape) -> Shape:
    """Both servers give both GEMMs' integer weights one group size, which divides each K."""
    if shape.format not in ("int4", "int8"):
        return shape
    sizes = shape.up_block[1], shape.down_block[1], shape.hidden_size, shape.intermediate_size
    block = 1, math.gcd(_GROUP, *sizes)
    return replace(shape, up_block=block, down_block=block)


def _vllm_served(shape: Shape) -> Shape:
    """A shard that cuts fp8 blocks gets one finer square block, or else is padded."""
    if shape.format != "fp8":
        return _with_one_group(shape)
    size, side = shape.intermediate_size, _FP8_BLOCK
    if size % side:
        side = math.gcd(side, size, shape.hidden_size)
    if side < _FINEST_FP8_BLOCK:
        size, side = size + -size % _FP8_BLOCK, _FP8_BLOCK
    return replace(shape, intermediate_size=size, up_block=(side, side), down_block=(side, side))


def _vllm_name(shape: Shape, device: str) -> str:
    device = re.sub(r"[\s/]+", "_", device)
    if "H200" in device.split("_"):
        device = "NVIDIA_H200"
    if device.startswith("AMD_Instinct"):  # vLLM names a virtual function after its card.
        device = device.removesuffix("_VF")
    return _stem(shape, shape.intermediate_size, device, ",")


def _sglang_served(shape: Shape) -> Shape:
    """A shard that cuts fp8 blocks gets finer ones along the cut only."""
    if shape.format != "fp8":
        return _with_one_group(shape)
    whole = _FP8_BLOCK, _FP8_BLOCK
    served = replace(shape, up_block=whole, down_block=whole).as_shard()
    if served.up_block[0] < _FINEST_FP8_BLOCK:
        raise ValueError(
            f"SGLang cannot run block fp8 with an intermediate size of {shape.intermediate_size} "
            f"a rank: choose a tp that leaves a multiple of {_FINEST_FP8_BLOCK}"
        )
    return served


def _sglang_name(shape: Shape, device: str) -> str:
    stored = shape.intermediate_size // (2 if shape.format == "int4" else 1)
    stem = _stem(shape, stored, device.replace(" ", "_"), ", ")
    return stem + ",per_channel_quant=True" * (shape.format == "fp8_channel")


VLLM = Server(
    "vllm", "vLLM", "model_executor/layers/fused_moe/configs", "0.36.0", _vllm_served, _vllm_name
)
SGLANG = Server(
    "sglang",
    "SGLang",
    "srt/layers/moe/moe_runner/triton_utils",
    "1.0.1",
    _sglang_served,
    _sglang_name,
)
SERVERS = {server.package: server for server in (VLLM, SGLANG)}
