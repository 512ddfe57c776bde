"""What the flag changes, what it leaves to vLLM, and that nothing changes without it."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.integrations.vllm.layers import (
    SCHEMES,
    Checkpoint,
    blocks_of,
    compressed,
    make_layer,
    weights_of,
)
from tests.support.processes import install_entry_points, run_python

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("vllm")]
BLOCK = SCHEMES["block"][0]


@pytest.fixture
def triton_runs(engine, monkeypatch):
    """vLLM's own choice, on a machine where it has none."""
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.oracle import unquantized
    from vllm.model_executor.layers.fused_moe.oracle.base import MoEKernelOracle

    real = MoEKernelOracle.try_backend

    def try_backend(self, backend, *arguments, **keywords):
        if backend.name == "OOT":
            return real(self, backend, *arguments, **keywords)
        return (TritonExperts if backend.name == "TRITON" else None), []

    monkeypatch.setattr(MoEKernelOracle, "try_backend", try_backend)
    listed = [unquantized.UnquantizedMoeBackend.TRITON]
    monkeypatch.setattr(unquantized, "_get_priority_backends", lambda config: listed)
    return TritonExperts


def test_vllms_loader_finds_the_entry_point_which_imports_no_layers(tmp_path):
    install_entry_points(tmp_path)
    script = """
import sys, torch
sys.path.append(sys.argv[1])
from vllm.plugins import load_general_plugins
load_general_plugins()
name = "vllm.model_executor.layers.fused_moe"
print("=", name in sys.modules, torch.cuda.is_initialized())
import vllm.model_executor.layers.fused_moe as layers
hooked = hasattr(layers.RoutedExperts._get_quant_method, "__wrapped__")
print("=", hooked, "moe.integrations.vllm.experts" in sys.modules)
"""
    printed = run_python("-c", script, tmp_path, VLLM_HOST_IP="127.0.0.1").splitlines()
    assert [line for line in printed if line.startswith("=")] == ["= False False", "= True False"]


def test_the_config_takes_our_names_and_no_others(engine):
    from vllm.config import KernelConfig

    assert KernelConfig(moe_backend="moe-bf12").moe_backend == "moe_bf12"
    with pytest.raises(ValueError, match="'moe', 'moe_bf12'"):
        KernelConfig(moe_backend="moe_bf11")


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("quantization", [None, BLOCK])
def test_without_the_flag_nothing_changes(triton_runs, warnings_of_vllm, backend, quantization):
    method = make_layer(backend, quantization).quant_method
    assert method.experts_cls is triton_runs and type(method).__module__.startswith("vllm.")
    assert not warnings_of_vllm


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"is_lora_enabled": True}, "LoRA"),
        ({"is_lora_enabled": True, "quantization": BLOCK}, "LoRA"),
        ({"activation": "relu2"}, "RELU2 activation"),
        ({"activation": "situ"}, "without activation_situ_beta"),
        (
            {"ep": 2, "parallel": {"dp_size": 2, "all2all_backend": "flashinfer_nvlink_two_sided"}},
            "parallel",
        ),
        ({"quantization": blocks_of(16)}, "blocks of [16, 16]"),
    ],
)
def test_other_layers_go_to_vllm_with_one_line(triton_runs, warnings_of_vllm, fields, reason):
    layers = [make_layer(**fields) for _ in range(2)]
    assert all(layer.quant_method.experts_cls is triton_runs for layer in layers)
    (line,) = (line for line in warnings_of_vllm if "--moe-backend" in line)
    assert "vLLM's own choice" in line and reason in line


def test_a_format_whose_oracle_takes_no_plugin_goes_to_vllm(triton_runs, warnings_of_vllm):
    int8 = {"type": "int", "num_bits": 8, "symmetric": True}
    scheme = compressed(
        int8 | {"strategy": "channel"}, int8 | {"strategy": "token", "dynamic": True}
    )
    layer = make_layer(quantization=scheme | {"format": "int-quantized"})
    (line,) = (line for line in warnings_of_vllm if "--moe-backend" in line)
    assert layer.quant_method.experts_cls is triton_runs and "int8" in line.lower()


def test_a_layer_that_picks_its_own_method_hears_of_no_flag(triton_runs, warnings_of_vllm):
    from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod

    class OwnWays(RoutedExperts):
        def _get_quant_method(self, prefix, quant_config, moe_config):
            return UnquantizedFusedMoEMethod(moe_config)

    assert make_layer(layer_class=OwnWays).quant_method.experts_cls is triton_runs
    (line,) = warnings_of_vllm
    assert "vLLM's own choice: OwnWays picks kernels of its own" in line


@pytest.mark.parametrize(
    ("family", "blackwell", "declined"),
    [("ergo", False, True), ("flint", True, True), ("flint", False, False)],
)
def test_models_that_need_vllms_kernels_get_them(
    engine, triton_runs, warnings_of_vllm, monkeypatch, family, blackwell, declined
):
    model = SimpleNamespace(hf_text_config=SimpleNamespace(model_type=family))
    monkeypatch.setattr(engine, "model_config", model)
    platform = SimpleNamespace(is_device_capability_family=lambda _: blackwell)
    monkeypatch.setattr("moe.integrations.vllm.selection.current_platform", platform)
    assert (make_layer().quant_method.experts_cls is triton_runs) == declined
    assert sum(family.title() in line for line in warnings_of_vllm) == declined


@pytest.mark.parametrize(
    ("weights", "fields", "reason"),
    [
        ({"num_bits": 8, "symmetric": False}, {}, "int8 weights with zero points"),
        ({"group_size": 96}, {"hidden": 192, "inner": 192}, "a power of two"),
        ({}, {"in_dtype": torch.float32}, "torch.float32 activations with int4"),
    ],
)
def test_integers_that_no_kernel_takes_go_to_vllm(warnings_of_vllm, weights, fields, reason):
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_wna16 as module,
    )

    from moe.integrations.vllm.interface import load_backend

    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64} | weights
    scheme = compressed(weights, None) | {"format": "pack-quantized"}
    load_backend()
    with patch.object(module, "select_wna16_moe_backend", return_value=(None, object)):
        layer = make_layer(quantization=scheme, **fields)
    (line,) = warnings_of_vllm
    assert layer.quant_method.experts_cls is object and reason in line


def test_a_strict_scheme_is_declined(triton_runs, warnings_of_vllm, monkeypatch):
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    assert make_layer(quantization=BLOCK).quant_method.experts_cls is triton_runs
    assert "VLLM_STRICT_QUANT_SCHEME" in warnings_of_vllm[0]


@pytest.mark.parametrize(
    ("backend", "scheme", "fields", "reason"),
    [
        ("moe_bf12", "block", {}, "they are fp8"),
        ("moe_bf12", None, {"in_dtype": torch.float16}, "they are fp16, not bf16"),
        ("moe_bf12", None, {"intermediate_size_per_partition_unpadded": 96}, "pads them"),
        ("moe_fp7", None, {}, "they are bf16, not block fp8"),
        ("moe_fp7", "channel", {}, "not block fp8"),
        ("moe_fp7", "block", {"parallel": {"enable_eplb": True}}, "balancer"),
        ("moe_a8", "nvfp4", {}, "they are nvfp4, not mxfp4 or int4"),
        ("moe_a8", "int4_g32", {}, "groups of 32"),
    ],
)
def test_what_cannot_be_packed_runs_as_it_is(warnings_of_vllm, backend, scheme, fields, reason):
    checkpoint = Checkpoint(scheme)
    down = weights_of(checkpoint.start(checkpoint.layer(backend, **dict(fields))))["down"]
    assert getattr(down, "format", None) not in ("bf12", "fp7", "int4_a8")
    assert sum(reason in line for line in warnings_of_vllm) == 1


@pytest.mark.parametrize(
    ("owner", "name", "member", "message"),
    [
        ("FusedMoEExpertsModular", "apply", lambda self, x: x, r"apply now takes \(self, x\)"),
        ("FusedMoEExperts", "expects_unquantized_inputs", None, "has no expects_unquantized"),
    ],
)
def test_a_moved_interface_is_a_clear_error(engine, monkeypatch, owner, name, member, message):
    from vllm.model_executor.layers.fused_moe import modular_kernel

    from moe.integrations.vllm.interface import load_backend

    if member:
        monkeypatch.setattr(getattr(modular_kernel, owner), name, member)
    else:
        monkeypatch.delattr(getattr(modular_kernel, owner), name)
    load_backend.cache_clear()
    with pytest.raises(RuntimeError, match=f"{message}.*tested with vLLM 0"):
        make_layer()


def _keep_the_flag(model, *arguments):
    model.quant_method.process_weights_after_loading(model)


def _decline_biases(cls, config, *keys):
    return (False, "a new question") if config.has_bias else (True, None)


@pytest.mark.parametrize(
    ("name", "member", "message"),
    [
        (
            "layers.fused_moe.modular_kernel.FusedMoEExperts.is_supported_config",
            lambda cls, moe_config, weight_key, activation_key, activation_format: _decline_biases(
                cls, moe_config
            ),
            "declines a layer with biases",
        ),
        ("model_loader.reload.direct._module_refusal", lambda model: None, "keeps the checkpoint"),
        ("model_loader.reload.lifecycle.finish_direct_reload", _keep_the_flag, "weights are new"),
    ],
)
def test_changed_behaviour_is_a_clear_error(engine, monkeypatch, name, member, message):
    from moe.integrations.vllm.interface import load_backend

    load_backend()
    monkeypatch.setattr(f"vllm.model_executor.{name}", member)
    load_backend.cache_clear()
    with pytest.raises(RuntimeError, match=message):
        make_layer()
