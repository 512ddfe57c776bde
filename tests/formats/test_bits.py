"""Every code of every format widens exactly, in every position of a register."""

import re

import pytest
import torch

import moe
from moe.formats.device.bits import placing_ptx
from moe.formats.device.operands import Rows
from moe.formats.weight import as_projection
from moe.kernels.down import project_down
from moe.kernels.schedule import PassContext
from moe.kernels.sort import Plan
from moe.tiles.shape import Shape
from moe.tiles.tile import Tile
from tests.support.cases import HERE

SIZE = 256
STORED = {
    "e4m3fn": ("fp8_channel", torch.float8_e4m3fn),
    "e4m3fnuz": ("fp8_channel", torch.float8_e4m3fnuz),
    "int8": ("int8", torch.int8),
    "int4": ("int4", torch.uint8),
    "mxfp4": ("mxfp4", torch.uint8),
}
# On Hopper the first holds weights four bytes to a register, and the second two.
TILES = [
    Tile(16, 256, 128, num_warps=2, num_stages=2, kernel="direct", swap=True, widen=True),
    Tile(64, 128, 64, num_warps=8, kernel="direct", swap=True, widen=True),
]


def every_byte(format, dtype, device):
    """Weights [1, SIZE, 128] in which each column of bytes holds all 256 values but NaN."""
    width = 64 if dtype == torch.uint8 else 128
    codes = ((torch.arange(SIZE)[:, None] + 37 * torch.arange(width)) % 256).to(torch.uint8)
    values = torch.where(codes.view(dtype).float().isnan(), 0, codes).view(dtype)[None]
    if format == "mxfp4":
        scales = torch.randint(117, 137, (1, SIZE, 4), dtype=torch.uint8)
    else:
        scales = torch.ones(1, SIZE, 1)
    return moe.QuantizedWeight(values, scales, format).to(device)


@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("stored", STORED)
def test_an_identity_matrix_reads_the_weights_back(device, stored, dtype, tile):
    weight = every_byte(*STORED[stored], device)
    ids = torch.zeros(128, 1, dtype=torch.int32, device=device)
    context = PassContext(Plan(ids), Shape(SIZE, 128, 1, 1, 1, False, weight.format), HERE)
    identity = Rows(torch.eye(128, dtype=dtype, device=device))
    found = project_down(identity, as_projection(weight), dtype, context, tile)
    assert torch.equal(found.float().T, weight.dequantize()[0])


def permute(low, high, selector):
    source, digits = (low | high << 32).to_bytes(8, "little"), f"{selector:04x}"[::-1]
    picked = [(source[int(digit, 16) % 8], int(digit, 16) > 7) for digit in digits]
    return int.from_bytes([255 * (byte > 127) if sign else byte for byte, sign in picked], "little")


INSTRUCTIONS = {
    "mov.b32": lambda low, high=0: low | high << 16,
    "shl.b32": lambda value, count: value << count,
    "shr.u32": lambda value, count: value >> count,
    "lop3.b32": lambda a, b, c, table: {0xEA: a & b | c}[table],
    "prmt.b32": permute,
}


def execute(assembly, word, outputs):
    """The 16-bit results of the assembly, for machines that cannot run it."""
    registers = {f"${outputs}": word}
    for line in assembly.split(";")[1:-1]:
        instruction, target, *sources = re.findall(r"[$.\w]+", line)
        values = [registers[name] if name in registers else int(name, 0) for name in sources]
        registers[target] = INSTRUCTIONS[instruction](*values) % 2**32
    return [registers[f"${index}"] >> half & 0xFFFF for index in range(outputs) for half in (0, 16)]


@pytest.mark.parametrize(
    ("bits", "width", "shift", "mask", "fill"),
    [
        (8, 4, 0, 0x7F, 0x4300),
        (8, 2, 0, 0x80, 0x6400),
        (8, 4, 4, 0x87F0, 0),
        (8, 2, 7, 0xBF80, 0),
        (4, 4, 0, 0xF, 0x4300),
        (4, 4, 6, 0x81C0, 0),
        (4, 4, 9, 0x8E00, 0),
    ],
)
def test_the_assembly_places_the_bits_that_the_portable_code_does(bits, width, shift, mask, fill):
    assembly = placing_ptx(bits, width, shift, mask, fill)
    for codes in torch.randint(-(2**bits) // 2, 2**bits // 2, (200, 8 * width // bits)).tolist():
        word = sum(code % 2**bits << bits * index for index, code in enumerate(codes))
        assert execute(assembly, word, len(codes) // 2) == [c << shift & mask | fill for c in codes]
