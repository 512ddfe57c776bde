"""vLLM's own loader reads the adapters, with the command that docs/finetuning.md gives."""

import argparse
import re
import shlex
from types import SimpleNamespace

import pytest
import torch

import moe
from tests.hf import tiny
from tests.nn.layers import with_lora
from tests.support.oracle import assert_close
from tests.support.paths import ROOT

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("plain")]

BLOCK = "model.layers.1.mlp"


@pytest.fixture(autouse=True)
def unpinned(monkeypatch):
    for module in ("lora_model", "model_manager"):
        monkeypatch.setattr(f"vllm.lora.{module}.PIN_MEMORY", False)


def documented_options():
    from vllm.entrypoints.common.cli_args import LoRAParserAction

    command = re.search(r"vllm serve [^`]*", (ROOT / "docs/finetuning.md").read_text())[0]
    parser = argparse.ArgumentParser()
    parser.add_argument("--enable-lora", action="store_true", required=True)
    parser.add_argument("--enable-mixed-moe-lora-format", action="store_true")
    parser.add_argument("--max-lora-rank", type=int)
    parser.add_argument("--lora-modules", nargs="+", action=LoRAParserAction)
    return parser.parse_args(shlex.split(command.replace("\\\n", ""))[3:])


def changes_in_vllm(folder, model):
    """What vLLM adds to gate_up and down. Only the model and its layer are stand-ins."""
    from vllm.config.lora import LoRAConfig
    from vllm.lora.layers import FusedMoEWithLoRA
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.peft_helper import PEFTHelper

    options, name = documented_options(), f"{BLOCK}.experts"
    mixed = options.enable_mixed_moe_lora_format
    config = LoRAConfig(max_lora_rank=options.max_lora_rank, enable_mixed_moe_lora_format=mixed)
    (helper := PEFTHelper.from_local_dir(str(folder), None)).validate_legal(config)
    adapter = LoRAModel.from_local_checkpoint(
        str(folder), {"experts", "q_proj"}, helper, device="cpu", dtype=torch.float32
    )
    adapter.is_3d_lora_weight = options.lora_modules[0].is_3d_lora_weight
    sizes = {"local_num_experts": tiny.EXPERTS, "global_num_experts": tiny.EXPERTS, "ep_rank": 0}
    manager = object.__new__(LoRAModelManager)
    vars(manager).update(
        modules={name: object.__new__(type("Layer", (FusedMoEWithLoRA,), sizes))},
        model=SimpleNamespace(config=SimpleNamespace(architectures=[type(model).__name__])),
        packed_modules={},
        lora_config=config,
        is_pooling_model=False,
        _enable_mixed_moe_lora_format=mixed,
    )
    manager._validate_moe_lora_format(adapter)
    manager._create_merged_loras_inplace(adapter)
    gate, down, up = map(torch.bmm, adapter.loras[name].lora_b, adapter.loras[name].lora_a)
    return {"gate_up": torch.cat((gate, up), 1), "down": down}


def our_changes(layer):
    before = [weight.clone() for weight in layer.experts.weights()]
    gate_up, down = map(torch.sub, layer.merge_lora().experts.weights(), before)
    return {"gate_up": gate_up, "down": down}


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_vllm_reads_what_save_lora_and_peft_wrote(family, tmp_path):
    (model := tiny.make_model(family)).save_pretrained(tmp_path)
    layer = moe.MoELayer.from_pretrained(tmp_path, 1).requires_grad_(False)
    moe.save_lora({BLOCK: with_lora(layer, 16, 32)}, tmp_path / "ours")
    assert_close(changes_in_vllm(tmp_path / "ours", model), our_changes(layer), 1e-4)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=16, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False
    )
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "theirs")
    moe.load_lora({BLOCK: layer}, tmp_path / "theirs")
    assert_close(changes_in_vllm(tmp_path / "theirs", model), our_changes(layer), 1e-4)


def test_vllm_refuses_a_trained_router(tmp_path):
    (model := tiny.make_model("qwen3_moe")).save_pretrained(tmp_path)
    layer = with_lora(moe.MoELayer.from_pretrained(tmp_path, 1))
    layer.router.weight.data += 1
    moe.save_lora({BLOCK: layer}, tmp_path)
    with pytest.raises(ValueError, match="modules_to_save"):
        changes_in_vllm(tmp_path, model)
