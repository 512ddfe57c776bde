"""The cost model's counts and choices."""

from dataclasses import replace
from itertools import product
from statistics import fmean

import pytest
import torch

from moe.formats.registry import FORMATS
from moe.tiles.cost import floor_us, predict_us
from moe.tiles.counts import expected_blocks
from moe.tiles.limits import pass_refusal
from moe.tiles.ranking import best, default_tiles, families
from tests.support.tiles import GPUS
from tuner.calibrate.sweep import shape_of
from tuner.workload.routing import draw_routing

H100 = GPUS["sm_90"]
SIZES = 3072, 1024, 64, 4


@pytest.mark.parametrize(("tokens", "height"), [(1, 16), (20, 16), (250, 16), (4096, 128)])
def test_the_expected_row_blocks_match_drawn_routings(tokens, height):
    draws = (torch.rand(tokens, 64).topk(4).indices.flatten().bincount() for _ in range(50))
    drawn = sum(float((counts / height).ceil().sum()) for counts in draws) / 50
    assert expected_blocks(shape_of(SIZES), tokens, height) == pytest.approx(drawn, rel=0.03)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("arch", GPUS)
def test_every_default_can_run_and_is_predicted_above_the_floor(arch, format):
    shape, gpu = shape_of(SIZES, format), GPUS[arch]
    for tokens in (1, 100, 5000):
        tiles = default_tiles(shape, tokens, gpu)
        assert pass_refusal(tiles, shape, tokens, gpu) is None
        work = expected_blocks(shape, tokens, tokens), shape.local_rows(tokens)
        floor = floor_us(shape, tokens, *work, gpu.tb_per_s, 2 * gpu.tflops)
        assert predict_us(tiles, shape, tokens, gpu) > floor


@pytest.mark.parametrize("format", ["bf16", "fp8", "bf12", "int4"])
def test_one_token_is_not_sorted_and_a_long_prompt_takes_the_hopper_kernels(format):
    one, many = (default_tiles(shape_of(SIZES, format), n, H100) for n in (1, 16384))
    assert not one["up"].sorts
    assert many["up"].kind.warp_specialized


@pytest.mark.parametrize("format", ["int8", "int4", "mxfp4"])
def test_the_unsorted_default_is_the_best_pair_and_not_each_gemms_best(format):
    shape = shape_of((2048, 768, 128, 8), format)
    family = next(it for it in families(shape, 1, H100) if not it["up"][0].sorts)
    pairs = ({"up": up, "down": down} for up, down in product(*family.values()))
    least = min(predict_us(tiles, shape, 1, H100) for tiles in pairs)
    assert predict_us(best(family), shape, 1, H100) == pytest.approx(least)


@pytest.mark.parametrize("format", ["int8", "fp8", "fp7"])
def test_one_tokens_down_kernel_loads_all_its_weights_during_the_up_kernel(format):
    down = default_tiles(shape_of((4096, 384, 128, 8), format), 1, H100)["down"]
    assert down.kernel == "hopper_vector" and down.block_k * down.num_stages == 384


@pytest.mark.parametrize("format", ["mxfp4", "mxfp4_a8", "int4_a8"])
def test_4_bit_experts_with_few_rows_get_low_tiles(format):
    shape = shape_of((4096, 512, 256, 6), format)
    for tokens in (256, 1024):
        assert all(tile.block_m <= 32 for tile in default_tiles(shape, tokens, H100).values())


@pytest.mark.parametrize(
    ("hidden", "tb_per_s", "kernel"),
    [(2048, 3.35, "grouped"), (2048, 4.8, "hopper_swap"), (2880, 3.35, "hopper_swap")],
)
def test_slow_memory_gets_long_reads_of_4_bit_weights_if_they_fit(hidden, tb_per_s, kernel):
    shape, gpu = shape_of((hidden, 768, 128, 8), "mxfp4"), replace(H100, tb_per_s=tb_per_s)
    assert default_tiles(shape, 64, gpu)["up"].kernel == kernel


@pytest.mark.parametrize(
    ("experts", "top_k", "ep", "tokens"),
    [(8, 2, 1, 2), (8, 2, 1, 4), (64, 8, 4, 4), (128, 8, 1, 8), (128, 8, 1, 16)],
)
def test_a_crowded_layer_touches_as_many_experts_as_skewed_routing(experts, top_k, ep, tokens):
    shape, generator = shape_of((512, 512, experts, top_k), ep=ep), torch.Generator().manual_seed(0)
    draws = (draw_routing("skewed", shape, tokens, generator).ids.unique() for _ in range(300))
    touched = fmean(int((ids < shape.num_experts).sum()) for ids in draws)
    assert expected_blocks(shape.crowded(), tokens, tokens) == pytest.approx(touched, rel=0.15)


@pytest.mark.parametrize(("tokens", "rereads"), [(4, True), (8, False)])
def test_the_default_stops_rereading_experts_before_even_routing_alone_says_so(tokens, rereads):
    shape, gpu = shape_of((4096, 384, 128, 8)), replace(H100, tb_per_s=4.8)
    assert best(families(shape, tokens, gpu)[0])["up"].kernel == "hopper_vector"
    assert (default_tiles(shape, tokens, gpu)["up"].kernel == "hopper_vector") == rereads


@pytest.mark.parametrize(("tb_per_s", "rereads"), [(3.35, True), (4.8, False)])
def test_slow_memory_keeps_the_vector_kernels_for_longer(tb_per_s, rereads):
    shape, gpu = shape_of((2048, 768, 128, 8), "bf12"), replace(H100, tb_per_s=tb_per_s)
    assert (default_tiles(shape, 8, gpu)["up"].kernel == "hopper_vector") == rereads


@pytest.mark.parametrize("format", ["bf16", "bf12", "fp8", "int8"])
def test_no_default_rereads_experts_at_16_tokens_even_among_very_many(format):
    shape = shape_of((2048, 512, 1024, 10), format)
    assert best(families(shape, 16, H100)[0])["up"].kernel == "hopper_vector"
    assert all(tile.kind.matrix_units for tile in default_tiles(shape, 16, H100).values())
