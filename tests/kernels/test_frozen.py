"""The gradient through quantised weights, which are never dequantised as a whole."""

import pytest
import torch

from moe.formats.base import Projection
from moe.ops import dispatch
from moe.tiles.frozen import frozen_thresholds, frozen_tiles
from tests.support.cases import HERE, Case, check_gradients
from tests.support.fences import fenced
from tests.support.schemes import SCHEMES, scheme_case


def check(case, monkeypatch):
    case, grad_out = case.trainable(), torch.randn_like(case.x)
    with monkeypatch.context() as patch, fenced():
        patch.setattr(Projection, "dequantize", None)
        found = case.gradients(Case.run, grad_out)
    assert {"x", "topk_weights"} <= found.keys()
    check_gradients(case, found, grad_out)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_format_passes_the_gradient(device, monkeypatch, scheme):
    check(scheme_case(device, scheme, 4, 160, 64, routing="absent"), monkeypatch)


@pytest.mark.parametrize("scheme", ["int4_32_zeros", "nvfp4"])
def test_fp16_with_biases_and_interleaved_rows(device, monkeypatch, scheme):
    case = scheme_case(device, scheme, 5, 128, 64, dtype="fp16", bias=True, interleaved=True)
    check(case, monkeypatch)


def test_every_tile(device, monkeypatch):
    case = scheme_case(device, "int4", 12, 128, 64, routing="ragged")
    tiles = [frozen_tiles(case.shape, tokens, HERE) for tokens in frozen_thresholds(case.shape)]
    for chosen in tiles:
        monkeypatch.setattr(dispatch, "frozen_tiles", lambda *_, chosen=chosen: chosen)
        check(case, monkeypatch)
