"""`target=sglang` on checkpoints: what SGLang fuses, and what it keeps off its Triton kernel."""

import json
from dataclasses import replace
from functools import partial
from importlib import import_module

import pytest
import torch

from tests.hf.stored import compressed
from tests.tuner.targets.common import make_target
from tuner.errors import TunerError
from tuner.targets.base import LAYER, Cell
from tuner.targets.moe import resolve

DEEPSEEK = {
    "model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "hidden_size": 512,
    "moe_intermediate_size": 384, "n_routed_experts": 256, "n_shared_experts": 1,
    "num_experts_per_tok": 8, "num_hidden_layers": 4, "first_k_dense_replace": 1,
}  # fmt: skip
FP8_INPUTS = {"type": "float", "num_bits": 8, "dynamic": True, "strategy": "token"}
BLOCKS = compressed("float", 8, "block", FP8_INPUTS, "float-quantized", block_structure=[128, 128])
INT4 = compressed("int", 4, "group", group_size=128, symmetric=True)


def target_for(folder, overrides="", **fields):
    (folder / "config.json").write_text(json.dumps(DEEPSEEK | fields))
    return make_target(f"target=sglang hw=h20 {overrides}", f"hf_model={folder}")


@pytest.mark.parametrize(
    ("fields", "overrides", "experts"),
    [
        ({}, "", 257),
        ({}, "ep=2", 128),
        ({"architectures": ["ExaoneMoEForCausalLM"]}, "", 256),
        ({"architectures": ["Step3p7ForConditionalGeneration"]}, "", 256),
        ({"architectures": ["ExaoneMoEForCausalLM"]}, "server.fused_shared_expert=true", 257),
        ({"n_routed_experts": 64}, "", 64),
        ({"n_routed_experts": 64, "architectures": ["Glm4MoeForCausalLM"]}, "", 65),
        ({"quantization_config": BLOCKS}, "", 257),
        ({"quantization_config": BLOCKS | {"ignore": ["re:.*shared_experts.*"]}}, "", 256),
        ({"quantization_config": INT4}, "", 256),
    ],
)
def test_the_architecture_decides_whether_the_shared_expert_is_fused(
    tmp_path, fields, overrides, experts
):
    assert target_for(tmp_path, overrides, **fields).path().name.startswith(f"E={experts},")


@pytest.mark.parametrize(
    ("quantization", "overrides", "message"),
    [
        (compressed("int", 8, "group", group_size=128), "", "symmetric int4"),
        (compressed("int", 4, "group", group_size=64), "", "groups of 32 or 128"),
        (compressed("int", 4, "group", group_size=128, symmetric=False), "", "symmetric int4"),
        (compressed("int", 4, "group", group_size=128, actorder="weight"), "", "no actorder"),
        (INT4, "tp=2", "192 columns cut them"),
        (BLOCKS, "tp=2", "192 columns cut them"),
    ],
)
def test_no_file_is_written_that_sglang_would_not_read(tmp_path, quantization, overrides, message):
    with pytest.raises(TunerError, match=f"{message}.*--moe-runner-backend moe"):
        target_for(tmp_path, overrides, quantization_config=quantization)


def test_our_back_ends_are_compared_with_the_fused_shared_expert(tmp_path):
    target = target_for(tmp_path)
    assert target.rivals() == [LAYER, "moe_bf12"]
    for rival in target.rivals():
        job = resolve(target, Cell(8), rival)[0].job
        call = job.workload("meta").batch(8).calls[0]
        assert (call.down.shape[0], call.routing[0].shape) == (257, (8, 9))


def test_the_command_keeps_the_shared_expert_apart_if_the_file_does(tmp_path):
    command = target_for(tmp_path, "server.fused_shared_expert=false").closing_lines()[-1]
    assert command.endswith("--moe-runner-backend triton --disable-shared-experts-fusion")


@pytest.mark.sglang
@pytest.mark.xdist_group("sglang")
def test_what_is_compiled_ahead_is_what_a_server_launches(monkeypatch):
    """A file with no `_down` beside it turns TMA on for both GEMMs."""
    target = make_target("target=sglang hw=h20 model=gpt_oss_20b")
    call, launches = target.job.workload("meta").batch(8).calls[0], []
    experts, tile = target.wrap(call), replace(target.rule(8), options=(("USE_TMA", True),))
    calls = import_module(f"{experts.sglang.package.__name__}.fused_moe")

    def launch(*arguments, **options):
        names = ("a_use_tma", "b_use_tma", "c_sorted", "swiglu_alpha", "swiglu_limit")
        launches.append({name: options[name] for name in names if options.get(name)})

    for module in (calls, experts.sglang.kernels):
        monkeypatch.setattr(module, "invoke_fused_moe_kernel", launch)
    monkeypatch.setattr(calls, "_moe_support_tma", lambda: True)
    monkeypatch.setattr(calls, "moe_align_block_size", lambda ids, *_: (ids.flatten(),) * 3)
    monkeypatch.setattr(calls, "moe_combine_topk", lambda *_, **__: None)
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    operator = torch.ops.sglang.inplace_fused_experts.default  # It is registered for CUDA only.
    monkeypatch.setattr(calls, "inplace_fused_experts", partial(operator.redispatch, cuda))
    with torch.compiler.set_stance("force_eager"):
        experts(*target.inputs(call), tile)
    experts.compile(*target.inputs(call), tile, target.job.gpu)
    assert launches[:2] == launches[2:]
    assert (launches[0]["swiglu_limit"], launches[1]["a_use_tma"]) == (7.0, True)
