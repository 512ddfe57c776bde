"""fp8 with a scale for each weight row, and for each token."""

from torch import Tensor

from moe.formats.base import Extent, Format, Scaling
from moe.formats.device.scaled import load_widened, widening_step
from moe.formats.fp8 import DTYPES, quantize_blocks, unscaled_step, widen_fp8


def _quantize(weight: Tensor) -> dict[str, Tensor]:
    return quantize_blocks(weight, (1, 0))


def _block(rows: int, depth: int, row_blocks: int, column_blocks: int) -> Extent | None:
    return (1, 0) if row_blocks == rows and column_blocks == 1 else None


FP8_CHANNEL = Format(
    "fp8_channel",
    8,
    DTYPES,
    load_widened,
    widening_step,
    fp8_step=unscaled_step,
    widen=widen_fp8,
    widening_cost=2.0,
    block=(1, 0),
    scaling=Scaling(_block, "[E, rows, 1]"),
    quantize=_quantize,
)
