"""A job takes a checkpoint's format by itself, and says where it differs from the model's."""

import pytest
import torch

import moe
from moe.functional import gather_experts
from tests.tuner.checkpoints import AWQ, FP8, UNKNOWN, checkpoint, packed_int4
from tests.tuner.targets.common import make_target


@pytest.mark.parametrize("more", ["", "dtype=int4"])
def test_the_table_is_the_one_that_the_checkpoints_layer_looks_up(tmp_path, more):
    target = make_target(f"hw=h100 {more}", checkpoint(tmp_path, packed_int4(32)))
    weights = (
        moe.quantize(torch.empty(8, rows, 256, device="meta"), "int4", group_size=32)
        for rows in (512, 256)
    )
    assert target.job.shape == gather_experts(*weights, "swiglu").shape(2) and not target.notes()


@pytest.mark.parametrize(
    ("quantization", "more", "format", "down_block", "note"),
    [
        (None, "", "bf16", (0, 0), ""),
        (FP8, "target=sglang", "fp8", (128, 128), "SGLang"),
        (AWQ, "tp=2", "int4", (1, 64), ""),
        (FP8, "dtype=fp7", "fp7", (128, 128), ""),
        (FP8 | {"expert_dtype": "fp4"}, "", "mxfp4_a8", (1, 32), "add dtype=mxfp4"),
        (FP8, "passes=backward", "bf16", (0, 0), "experts are in fp8"),
        (AWQ, "dtype=bf16", "bf16", (0, 0), "use dtype=int4"),
        (UNKNOWN, "", "bf16", (0, 0), "bitsandbytes"),
    ],
)
def test_the_format_of_a_checkpoints_job(tmp_path, quantization, more, format, down_block, note):
    target = make_target(f"hw=h100 {more}", checkpoint(tmp_path, quantization))
    assert (target.job.format, target.job.shape.down_block) == (format, down_block)
    notes = " ".join(target.notes())
    assert note in notes and bool(note) == bool(notes)


def test_a_preset_says_which_format_it_ships_in():
    (note,) = make_target("model=gpt_oss_120b hw=h100").notes()
    assert "ships in mxfp4" in note and "use dtype=mxfp4" in note
    assert not make_target("model=gpt_oss_120b hw=h100 dtype=mxfp4").notes()


@pytest.mark.skipif(torch.cuda.is_available(), reason="an H200 would be measured")
@pytest.mark.parametrize(("more", "ships"), [("", True), ("tp=3", False)])
def test_a_prediction_is_not_advised_over_a_shipped_table(more, ships):
    lines = " ".join(make_target(f"model=qwen3_30b hw=h200 dtype=bf12 {more}").closing_lines())
    assert ("ships for this shape" in lines, "export" in lines) == (ships, not ships)
