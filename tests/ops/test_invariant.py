"""With `batch_invariant=True`, a token has the same bits in any batch."""

from dataclasses import replace

import pytest
import torch

from moe.formats.registry import FORMATS
from moe.inputs import LoRA, Rule
from moe.ops.linear import invariant_linear
from moe.ops.route import route
from moe.reference import SCORINGS, relative_error
from moe.tiles.invariant import invariant_tiles, sums_in_order
from moe.tiles.kinds import WITHOUT_MATRIX_UNITS
from moe.tiles.limits import pass_refusal
from moe.tiles.ranking import default_tiles
from tests.support.cases import ON_GPU, make_case
from tests.support.schemes import SCHEMES, scheme_case
from tests.support.tiles import GPUS, shape_of


def check(case, counts, **options):
    """The last tokens, alone and at the end of longer batches, and in training."""

    def run(case, tokens):
        rows = {name: getattr(case, name)[-tokens:] for name in ("x", "ids", "topk_weights")}
        return replace(case, **rows).run(batch_invariant=True, **options)

    whole = run(case, len(case.x))
    for tokens in counts:
        assert torch.equal(run(case, tokens), whole[-tokens:]), tokens
    assert torch.equal(run(case.trainable(["x"]), counts[-1]), whole[-counts[-1] :])
    return whole


@pytest.mark.parametrize("scheme", ["bf16", "fp8", "int4"])
def test_on_the_kernels(device, scheme):
    tokens, counts = (4096, [1, 40]) if ON_GPU else (7, [1])
    if scheme == "bf16":
        case = make_case(device, tokens, 128, 128, bias=True)
    else:
        case = scheme_case(device, scheme, tokens, 128, 128)
    assert relative_error(check(case, counts), case.expected()) < case.tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_format_at_every_size(device, scheme):
    check(scheme_case(device, scheme, 16384, 512, 256), [1, 8, 64, 1024])


def test_with_adapters_and_weighted_inputs(device):
    case = make_case(device, 2, top_k=3)
    lora = LoRA(torch.randn(4, 4, 64, device=device), torch.randn(4, 64, 4, device=device), 0.1)
    check(case, [1], gate_up_lora=lora, weight_on_input=True)


def test_on_the_plain_path(plain):
    check(make_case("cpu", 70, 72, 21, format="fp32"), [1, 2, 33])


@pytest.mark.parametrize("scoring", SCORINGS)
def test_the_plain_router(plain, scoring):
    logits, rule = torch.randn(70, 7), Rule(3, scoring)
    alone = torch.cat([route(row[None], None, rule)[1] for row in logits])
    assert torch.equal(route(logits, None, rule)[1], alone)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_dense_product(device, dtype):
    x, weight = (torch.randn(n, 72, device=device, dtype=dtype) for n in (67, 13))
    out = invariant_linear(x, weight, torch.float32)
    assert relative_error(out, x.double() @ weight.double().T) < 1e-5
    assert torch.equal(invariant_linear(x[-1:], weight, torch.float32), out[-1:])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_the_tiles_of_all_counts_agree_and_can_run(format, arch):
    shape, gpu, seen = shape_of(2048, 768, 128, 8, format=format), GPUS[arch], set()
    for tokens in (1, 64, 16384):
        usual = default_tiles(shape, tokens, gpu, "forward", WITHOUT_MATRIX_UNITS)
        tiles = invariant_tiles(usual, shape, tokens, gpu, WITHOUT_MATRIX_UNITS)
        assert pass_refusal(tiles, shape, tokens, gpu) is None
        seen |= set(tiles.items())
    if arch == "sm_90" and format != "fp32":
        assert len(seen) > 2 and all(sums_in_order(name, tile, shape) for name, tile in seen)
    else:
        assert len(seen) == 2
