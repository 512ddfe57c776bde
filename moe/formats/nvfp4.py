"""Weight-only NVFP4: e2m1 codes, an e4m3 scale for each 16 of a row, and one fp32 scale over all.

A tensor-parallel shard whose edge cuts a group repeats the scales onto a finer one.
"""

import torch
from torch import Tensor

from moe.formats import e2m1
from moe.formats.base import Format, Scaling, spread
from moe.formats.device.scaled import load_widened, widening_step
from moe.formats.fp8 import LARGEST
from moe.formats.packing import groups_up_to, magnitudes

GROUP = 16
_LEAST_SCALE = 2.0**-9


def _quantize(weight: Tensor, parts: int = 1) -> dict[str, Tensor]:
    if type(parts) is not int or parts not in (1, 2) or len(weight) % parts:
        raise ValueError(
            f"parts={parts!r} for {len(weight)} rows: use 1, or 2 to scale gate and up apart"
        )
    weight, block = weight.float(), (1, GROUP)
    wanted = magnitudes(weight, block) / e2m1.LEVELS[-1]
    overall = (wanted.view(parts, -1).amax(1, keepdim=True) / LARGEST).clamp_min(1e-30)
    by_row = overall.repeat_interleave(len(weight) // parts, 0)
    scales = (wanted / by_row).clamp(_LEAST_SCALE, LARGEST).to(torch.float8_e4m3fn)
    values = e2m1.encode(weight / spread(scales.float() * by_row, block, *weight.shape))
    return {"values": values, "scales": scales, "global_scales": overall}


def _dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    return e2m1.decode(values) * scales.float()


NVFP4 = Format(
    "nvfp4",
    4,
    (torch.uint8,),
    load_widened,
    widening_step,
    widen=e2m1.widen,
    pairs=e2m1.PAIRS,
    widening_cost=2.8,
    block=(1, GROUP),
    scaling=Scaling(
        groups_up_to(GROUP, 2),
        "[E, rows, depth / 16] rounded up, or a finer power of two",
        (torch.float8_e4m3fn,),
        ("global_scales",),
    ),
    quantize=_quantize,
    dequantize=_dequantize,
)
