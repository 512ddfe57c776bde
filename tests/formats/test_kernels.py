"""Each format in each kind of kernel, against the reference.

On a GPU these are the only tests that run NVIDIA's inline assembly and each operand layout.
"""

from dataclasses import replace

import pytest
import torch

import moe
from moe.formats.base import WHOLE_ROW
from moe.kernels.quantize import plan_quantizing, quantize_rows
from moe.reference import relative_error
from moe.tiles.tile import Tile
from tests.support.cases import HERE, ON_GPU, TOLERANCES
from tests.support.fences import Fences, fenced
from tests.support.schemes import (
    FP8_SCHEMES,
    SCHEMES,
    UNPACKED_TO_FP8,
    as_fnuz,
    each_tensor,
    scheme_case,
)
from tests.support.tiles import GPUS

WIDENING = {
    "few_rows": Tile(16, 128, 128, num_warps=2, num_stages=2, swap=True, widen=True),
    "many_rows": Tile(64, 128, 64, swap=True, tma=True, persistent=1, widen=True),
    "direct": Tile(16, 128, 256, num_stages=2, kernel="direct", widen=True),
    "vector": Tile(1, 128, 128, num_stages=1, kernel="vector"),
}
# On 16-bit activations, an `_a8` format runs the very kernels of its source.
STORED_APART = [name for name in SCHEMES if "_a8" not in name]
NATIVE = Tile(16, 128, 128, swap=True)
needs_fp8_units = pytest.mark.skipif(ON_GPU and not HERE.has_fp8, reason="needs fp8 units")
interpreted = pytest.mark.skipif(ON_GPU, reason="stands in for another GPU")


def check(case, tile, gpu=HERE, down=None):
    case = each_tensor(case, lambda t: Fences().copy(t) if t.is_contiguous() else t)
    with fenced():
        out = case.run_tiles({"up": tile, "down": down or tile}, gpu)
    exact = tile.widen or tile.kernel == "vector"
    bound = TOLERANCES["bf16" if exact else case.down.format]
    assert relative_error(out, case.expected()) < bound


@pytest.mark.parametrize("tile", WIDENING)
@pytest.mark.parametrize("scheme", STORED_APART)
def test_widened_weights_match(device, scheme, tile):
    check(scheme_case(device, scheme, 2 if tile == "vector" else 9), WIDENING[tile])


@pytest.mark.parametrize(
    "scheme", ["fp8_tensor_static", "int8_32", "int4_32_zeros", "mxfp4", "nvfp4", "bf12"]
)
def test_the_vector_kernel_takes_several_slots_at_once(device, scheme):
    case = scheme_case(device, scheme, 2, 128, 64, routing="absent", bias=True)
    check(case, WIDENING["vector"], down=Tile(2, 32, 64, num_stages=1, kernel="vector"))


@needs_fp8_units
@pytest.mark.parametrize("tile", [NATIVE, Tile(64, 128, 64, tma=True)], ids=str)
@pytest.mark.parametrize("scheme", FP8_SCHEMES)
def test_fp8_activations_match(device, scheme, tile):
    check(scheme_case(device, scheme, bias=True), tile)


@needs_fp8_units
@pytest.mark.parametrize("scheme", UNPACKED_TO_FP8)
def test_weights_that_unpack_to_fp8_match(device, scheme):
    check(scheme_case(device, scheme, bias=True), NATIVE)


@interpreted
@pytest.mark.parametrize("scheme", UNPACKED_TO_FP8)
def test_they_unpack_to_amds_fp8_too(scheme):
    check(scheme_case("cpu", scheme, 4, 160, 64), NATIVE, GPUS["gfx942"])


@pytest.mark.parametrize("scheme", STORED_APART)
def test_ragged_sizes_and_fp16_match(device, scheme):
    sizes = (198, 34) if "4" in scheme else (198, 33)
    dtype = "bf16" if scheme == "bf12" else "fp16"
    case = scheme_case(device, scheme, 9, *sizes, dtype=dtype, bias=True, routing="absent")
    check(case, replace(WIDENING["few_rows"], tma=True))


@pytest.mark.parametrize(
    "scheme", ["fp8_channel", "int8_32", "int4_32_zeros", "mxfp4", "nvfp4", "bf12", "fp7"]
)
@pytest.mark.parametrize("layout", ["transposed", "spaced"])
def test_any_strides_work(device, scheme, layout):
    def restride(tensor):
        if layout == "transposed":
            return tensor.mT.contiguous().mT
        return torch.stack((tensor, tensor), -1)[..., 1]

    case = scheme_case(device, scheme, 9, 128, 64, activation="swiglu_clamped", interleaved=True)
    check(each_tensor(case, restride), WIDENING["many_rows"])


@pytest.mark.parametrize("scales", [torch.float16, torch.float32])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_scales_need_not_have_the_activations_type(device, scales, dtype):
    case = scheme_case(device, "int4_32_zeros", 9, 128, 64, dtype=dtype, activation="relu2")
    check(
        each_tensor(case, lambda t: t.to(scales) if t.is_floating_point() else t),
        WIDENING["few_rows"],
    )


def test_fp16_keeps_the_digits_of_tiny_scales(device):
    case = scheme_case(device, "fp8", 9, 256, 64, dtype="fp16")
    down = replace(case.down, scales=case.down.scales * 2.0**-8)
    check(replace(case, x=case.x * 8, down=down), WIDENING["direct"])


@pytest.mark.parametrize("scheme", STORED_APART)
def test_the_shards_outputs_sum_to_the_whole(device, scheme):
    case = scheme_case(device, scheme, 3, 128, 144)  # 72 a rank cuts every kind of block.
    tile, total = WIDENING["few_rows"], 0
    for rank in range(2):
        shard = replace(case, gate_up=case.gate_up.shard(1, rank, 2, 2))
        shard = replace(shard, down=case.down.shard(2, rank, 2))
        total += shard.run_tiles({"up": tile, "down": tile}).float()
    assert relative_error(total, case.expected()) < TOLERANCES["bf16"]


@interpreted
@pytest.mark.parametrize("scheme", FP8_SCHEMES)
@pytest.mark.parametrize("tile", [NATIVE, WIDENING["few_rows"], WIDENING["vector"]], ids=str)
@pytest.mark.parametrize("variant", ["e4m3fn", "e4m3fnuz"])
def test_both_fp8_variants_run_on_amd(scheme, tile, variant):
    case = scheme_case("cpu", scheme, 4, 160, 64)
    case.down.values.view(torch.uint8)[:, :, 0] = 0x80  # -0 in one variant and NaN in the other
    if variant == "e4m3fnuz":
        case = replace(case, gate_up=as_fnuz(case.gate_up), down=as_fnuz(case.down))
    check(case, tile, GPUS["gfx942"])


@pytest.mark.skipif(HERE.is_amd, reason="AMD may multiply them")
def test_fnuz_weights_are_not_multiplied_as_e4m3fn(device):
    case = scheme_case(device, "fp8_channel", 3, 64, 32)
    with pytest.raises(ValueError, match=r"e4m3fnuz, which .* does not multiply"):
        check(replace(case, gate_up=as_fnuz(case.gate_up)), NATIVE)


@needs_fp8_units
@pytest.mark.parametrize("depth", [33, 5000])
def test_each_token_gets_its_own_scale(device, depth):
    x = torch.randn(5, depth, device=device) * 10.0 ** torch.arange(-2, 3, device=device)[:, None]
    rows = quantize_rows(plan_quantizing(x.bfloat16(), WHOLE_ROW, HERE.fp8_dtype), HERE)
    assert rows.scales.shape == (5, 1)
    for found, expected in zip(rows.data.float() * rows.scales, x, strict=True):
        assert relative_error(found, expected) < 0.04


@needs_fp8_units
def test_a_static_scale_saturates(device):
    x = torch.tensor([[1.0, -3.0, 1e4, -1e4]], device=device).bfloat16()
    scale, largest = torch.tensor(0.5, device=device), torch.finfo(HERE.fp8_dtype).max
    rows = quantize_rows(plan_quantizing(x, WHOLE_ROW, HERE.fp8_dtype, scale), HERE)
    assert rows.data.float().tolist() == [[2.0, -6.0, largest, -largest]]
    assert rows.scales.tolist() == [[0.5]]


@needs_fp8_units
@pytest.mark.parametrize(("name", "scale"), [("gate_up", 2e-4), ("down", 1e-5)])
def test_each_static_scale_reaches_its_activations(device, name, scale):
    case = scheme_case(device, "fp8_tensor_static", 9, 128, 64)
    tight = replace(getattr(case, name), input_scale=torch.tensor(scale, device=device))
    out = replace(case, **{name: tight}).run_tiles({"up": NATIVE, "down": NATIVE})
    assert 0 < out.float().norm() < 0.1 * case.expected().norm()


def test_nan_in_one_token_stays_there(device):
    case = scheme_case(device, "int4", 9, 128, 64)
    case.x[4, 7] = torch.nan
    out = moe.fused_experts(case.x, case.gate_up, case.down, case.ids, case.topk_weights)
    assert out.isnan().any(1).tolist() == [token == 4 for token in range(9)]
