"""The flag: what it changes, what it leaves to SGLang, and what it says."""

import pickle

import pytest
import torch

from tests.integrations.sglang import checkpoints
from tests.integrations.sglang.layers import Checkpoint, format_of, quantization
from tests.support.processes import first_on_path, install_entry_points, run_python

pytestmark = [pytest.mark.sglang, pytest.mark.xdist_group("sglang")]

DECLINED = "--moe-runner-backend moe leaves experts to SGLang's own choice: "


def method_of(layer):
    return type(layer.quant_method).__name__


def test_without_the_flag_the_plugin_adds_names_and_imports_no_layers(tmp_path):
    install_entry_points(tmp_path)
    script = """
import sys
from sglang.srt.arg_groups.choices import MOE_RUNNER_BACKEND_CHOICES
from sglang.srt.plugins import load_plugins
load_plugins()
assert {"moe", "moe_bf12", "moe_fp7", "moe_a8"} < set(MOE_RUNNER_BACKEND_CHOICES)
heavy = "moe.integrations.sglang.backend", "sglang.srt.layers", "sglang.srt.server_args"
print([name for name in sys.modules if name.startswith(heavy)])
"""
    assert run_python("-c", script, PYTHONPATH=first_on_path(tmp_path)).strip() == "[]"


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_sglangs_own_names_are_untouched(backend, start, lines):
    start()  # This applies the hooks on the layers.
    assert start(backend).resolved_dict()["moe_runner_backend"] == backend
    assert (method_of(Checkpoint.random("bf16").build()), lines()) == (
        "UnquantizedFusedMoEMethod",
        [],
    )


def test_a_draft_model_follows_the_target_unless_it_has_its_own_flag(start, monkeypatch):
    monkeypatch.setattr("sglang.srt.layers.moe.utils.is_draft_moe_model", lambda: True)
    checkpoint = Checkpoint.random("bf16")
    start("moe_bf12")
    assert format_of(checkpoint.build()) == "bf12"
    start("auto", speculative_moe_runner_backend="moe")
    assert format_of(checkpoint.build()) == "bf16"
    start("moe", speculative_moe_runner_backend="triton")
    assert method_of(checkpoint.build()) == "UnquantizedFusedMoEMethod"


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("bf16", {"no_combine": True, "inplace": False}, "each expert's output"),
        ("bf16", {"activation": "silu_rounded"}, "no activation silu_rounded"),
        ("bf16", {"activation": "gelu", "gemm1_clamp_limit": 3.0}, "gemm1_clamp_limit=3.0"),
        ("fp8", {"gemm1_alpha": 1.7, "gemm1_clamp_limit": 7.0}, "rows alternate"),
    ],
)
def test_a_declined_layer_is_sglangs_and_one_line_says_why(kind, options, reason, start, lines):
    checkpoint = Checkpoint.random(kind)
    start("auto")
    expected = checkpoint.build(**options)
    start()
    layer, _ = (checkpoint.build(**options) for _ in range(2))
    assert (method_of(layer), layer.runner_backend) == (
        method_of(expected),
        expected.runner_backend,
    )
    assert torch.equal(layer.w13_weight.view(torch.uint8), expected.w13_weight.view(torch.uint8))
    (line,) = lines()
    assert line.startswith(DECLINED) and reason in line


def test_a_block_that_is_cut_too_finely_is_named_before_sglang_refuses_it(start, lines):
    start(tp_size=8)
    with pytest.raises(ValueError, match="not divisible"):
        Checkpoint.random("fp8").build()
    assert "intermediate size of 16 cuts the fp8 blocks of 128" in lines()[0]


def test_a_broken_scale_stops_the_load_unless_the_weights_are_dummies(start):
    checkpoint = Checkpoint.random("fp8")
    checkpoint.tensors[1, "down"]["weight_scale_inv"].fill_(torch.nan)
    start(load_format="dummy")
    assert format_of(checkpoint.build()) == "fp8"
    start()
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts\.down"):
        checkpoint.build()


def test_groups_in_activation_order_are_declined(start, lines):
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    start()
    config = quantization("gptq")
    config.desc_act = True
    assert method_of(FusedMoE(2, 128, 128, 0, quant_config=config)) == "GPTQMarlinMoEMethod"
    assert lines() == [DECLINED + "the kernels do not take groups in activation order."]


def test_a_name_that_does_not_apply_says_so_even_where_warnings_are_hidden(start, lines, caplog):
    caplog.set_level("ERROR")  # This is `sglang.Engine`'s default.
    start("moe_bf12")
    assert format_of(Checkpoint.random("fp16").build()) == "fp16"
    assert lines() == [
        "--moe-runner-backend moe_bf12 runs experts as moe does: they are fp16, not bf16."
    ]


def test_the_balancer_keeps_fp8_unpacked_since_ranks_could_decide_differently(start, lines):
    start("moe_fp7", enable_eplb=True)
    assert format_of(Checkpoint.random("fp8").build()) == "fp8"
    assert len(lines()) == 1 and "the expert balancer needs one format" in lines()[0]


@pytest.fixture
def resolve(start, tmp_path):
    """Resolves a server's arguments for gpt-oss, for which SGLang itself picks a back end."""
    from sglang.srt.server_args import ServerArgs

    checkpoints.save(tmp_path / "model", "gpt_oss", "bf16", hidden=32, inner=32)

    def resolve(**options):
        arguments = ServerArgs(
            model_path=str(tmp_path / "model"), device="cuda", attention_backend="triton", **options
        )
        arguments.resolve_once()
        return pickle.loads(pickle.dumps(arguments))  # A scheduler gets them in this way.

    return resolve


def test_the_name_reaches_the_scheduler_and_stops_sglangs_choice_for_a_model(resolve, lines):
    assert resolve().resolved_dict()["moe_runner_backend"] == "triton"
    ours = resolve(moe_runner_backend="moe")
    assert (ours.moe_runner_backend, ours.resolved_dict()["moe_runner_backend"]) == ("moe", "auto")
    assert not lines()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"enable_lora": True}, "--enable-lora."),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb."),
        ({"load_format": "sharded_state"}, "--load-format sharded_state."),
        ({"use_ray": True}, "Ray workers load no plugins."),
    ],
)
def test_with_an_option_that_we_decline_sglang_chooses(options, reason, resolve, lines):
    ours, theirs = (resolve(moe_runner_backend=name, **options) for name in ("moe", "auto"))
    assert (
        ours.resolved_dict()["moe_runner_backend"] == theirs.resolved_dict()["moe_runner_backend"]
    )
    (line,) = lines()
    assert line.startswith(DECLINED) and line.endswith(reason)


def test_a_hook_that_sglang_cannot_apply_stops_the_start(start):
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from moe.integrations.sglang.hooks import attach

    target = "sglang.srt.runtime_context.publish"  # SGLang skips a target that it has patched.
    with pytest.raises(RuntimeError, match=f"could not hook {target}"):
        attach(target, print, HookType.AFTER)
    HookRegistry._hooks[target].pop()
