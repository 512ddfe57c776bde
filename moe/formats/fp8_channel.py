"""fp8 with a scale for each weight row, and for each token."""

from torch import Tensor

from moe.formats.base import Format, Fp8Activations, Scaling
from moe.formats.device.scaled import load_widened, widening_step
from moe.formats.fp8 import DTYPES, PAIRS, quantize_blocks, unscaled_step, widen_fp8
from moe.formats.packing import one_a_row


def _quantize(weight: Tensor) -> dict[str, Tensor]:
    return quantize_blocks(weight, (1, 0))


FP8_CHANNEL = Format(
    "fp8_channel",
    8,
    DTYPES,
    load_widened,
    widening_step,
    fp8=Fp8Activations(unscaled_step),
    widen=widen_fp8,
    pairs=PAIRS,
    widening_cost=2.0,
    block=(1, 0),
    scaling=Scaling(one_a_row, "[E, rows, 1]"),
    quantize=_quantize,
)
