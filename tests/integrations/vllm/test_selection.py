"""What the flag changes, what it leaves to vLLM, and that nothing changes without it."""

import pytest
import torch

from tests.integrations.vllm.layers import SCHEMES, Checkpoint, blocks_of, compressed, make_layer
from tests.support.processes import run_python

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
    (installed := tmp_path / "moe_triton-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: moe-triton\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(
        "[vllm.general_plugins]\nmoe = moe.integrations.vllm.plugin:register\n"
    )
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


def test_a_strict_scheme_is_declined(triton_runs, warnings_of_vllm, monkeypatch):
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    assert make_layer(quantization=BLOCK).quant_method.experts_cls is triton_runs
    assert "VLLM_STRICT_QUANT_SCHEME" in warnings_of_vllm[0]


@pytest.mark.parametrize(
    ("scheme", "fields", "reason"),
    [
        ("block", {}, "they are fp8"),
        (None, {"in_dtype": torch.float16}, "not bfloat16"),
        (None, {"intermediate_size_per_partition_unpadded": 96}, "pads them"),
    ],
)
def test_what_cannot_be_packed_runs_as_it_is(warnings_of_vllm, scheme, fields, reason):
    layer = Checkpoint(scheme).start(make_layer("moe_bf12", scheme and BLOCK, **fields))
    assert layer.w2_weight.is_floating_point()
    assert layer.quant_method.experts_cls.__name__ == "MoeExperts"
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
    with pytest.raises(RuntimeError, match=f"{message}.*tested with vLLM 0.35"):
        make_layer()
