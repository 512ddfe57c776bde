"""The names under which a trained layer is saved, against each family's own block."""

import pytest

import moe
from moe.nn.peft_families import find_block
from tests.hf import blocks
from tests.hf.test_families import LISTED, NEEDED


@pytest.mark.parametrize("family", sorted(filter(None, LISTED)))
def test_every_listed_family_has_the_names_that_are_written(family):
    model, index, name = blocks.make_block(family, **NEEDED.get(family, {}))
    layer = moe.MoELayer.from_config(model.config, layer=index, device="meta")
    names, theirs = (
        find_block(layer.model_type).names(layer),
        model.get_submodule(name).state_dict(),
    )
    written = {key for own in layer.state_dict() for key in names.get(own, ())}
    if family == "mistral4":  # Its layer has a bias of zeros, where transformers has none.
        written.remove("gate.e_score_correction_bias")
    assert written == {key for key in theirs if family != "qwen3_vl_moe" or "experts" not in key}
