"""Whole models, built and loaded from saved checkpoints by SGLang's own code."""

from importlib import import_module

import pytest
import torch
from safetensors.torch import save_file

from moe.reference import relative_error
from tests.integrations.sglang import checkpoints
from tests.integrations.sglang.layers import finish, routed, run, served
from tests.support.cases import TOLERANCES

pytestmark = [pytest.mark.sglang, pytest.mark.xdist_group("sglang")]


@pytest.fixture
def load(start, device, monkeypatch):
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader.loader import DefaultModelLoader

    def find_class(config):
        """SGLang's registry would import all its models, which takes ten seconds."""
        module = import_module(f"sglang.srt.models.{config.hf_config.model_type}")
        name = config.hf_config.architectures[0]
        return getattr(module, name), name

    monkeypatch.setattr("sglang.srt.model_loader.loader.get_model_architecture", find_class)
    # With no GPU, SGLang would otherwise take its rotary kernel from vLLM.
    monkeypatch.setattr("sglang.srt.layers.rotary_embedding.base._is_cpu", device == "cpu")

    def load(folder, backend="moe", **options):
        start(backend, **options)
        return DefaultModelLoader(LoadConfig()).load_model(
            model_config=ModelConfig(str(folder)), device_config=DeviceConfig(device)
        )

    return load


def gpt_oss_experts(tensors, x, ids, weights):
    """transformers' own, on the bf16 form of the checkpoint."""
    from transformers.models.gpt_oss import modeling_gpt_oss as model

    stem = "model.layers.1.mlp.experts."
    state = {name.removeprefix(stem): t for name, t in tensors.items() if name.startswith(stem)}
    count, inner, hidden = state["down_proj"].shape
    config = model.GptOssConfig(
        num_local_experts=count,
        hidden_size=hidden,
        intermediate_size=inner,
        experts_implementation="eager",
    )
    experts = model.GptOssExperts(config).requires_grad_(False)
    experts.load_state_dict(state)
    return experts(x.float(), ids.long(), weights)


@pytest.mark.parametrize(
    ("backend", "format", "inner"), [("moe", "mxfp4", 96), ("moe_bf12", "bf16", 64)]
)
def test_gpt_oss_on_two_ranks_before_and_after_an_update(
    backend, format, inner, load, tmp_path, lines, plain
):
    """With mxfp4 the ranks get two groups and one. The biases and the alternating rows count."""

    def save(name, format, seed):
        return checkpoints.save(tmp_path / name, "gpt_oss", format, seed, hidden=64, inner=inner)

    save("first", format, 0)
    models = [load(tmp_path / "first", backend, rank=rank, tp_size=2) for rank in range(2)]
    layers = [model.model.layers[1].mlp.experts for model in models]
    assert served(layers[0])["down"].shape[2] == {"mxfp4": 64, "bf16": 32}[format]
    for seed in (0, 1):
        for rank, model in enumerate(models * seed):
            update = save(f"update{rank}", format, seed)
            model.load_weights((name, t) for name, t in update.items() if ".experts." in name)
            finish(model)
        call = routed(layers[0])
        expected = gpt_oss_experts(save(f"exact{seed}", "bf16", seed), *call)
        total = sum(run(layer, *call).float() for layer in layers)
        assert relative_error(total, expected) < TOLERANCES[format]
    assert not lines()


@pytest.mark.parametrize(
    ("family", "format", "backend"), [("qwen", "bf16", "moe_bf12"), ("glm", "fp8", "moe_fp7")]
)
def test_an_updated_model_is_the_one_that_loads_afresh(
    family, format, backend, load, tmp_path, lines, plain
):
    for seed in (0, 1):
        tensors = checkpoints.save(tmp_path / str(seed), family, format, seed, 128, 128)
    updated, fresh = (load(tmp_path / name, backend) for name in "01")
    updated.load_weights(tensors.items())
    finish(updated)
    for layers in zip(updated.model.layers, fresh.model.layers, strict=True):
        call = routed(layers[0].mlp.experts)
        found, expected = (run(layer.mlp.experts, *call) for layer in layers)
        assert torch.equal(found, expected) and found.any()
    assert not lines()


def test_a_model_without_sglangs_layer_gets_a_line(load, tmp_path, lines):
    checkpoints.save(tmp_path / "model", "qwen", "bf16", hidden=32, inner=32)
    config = tmp_path / "model" / "config.json"
    config.write_text(config.read_text().replace("Qwen3Moe", "Qwen3").replace("_moe", ""))
    save_file({}, tmp_path / "model" / "model.safetensors")
    load(tmp_path / "model")
    (line,) = lines()
    assert line.endswith("Qwen3ForCausalLM has none of SGLang's FusedMoE layers.")
