"""A transformers model of the user's own that holds a `MoELayer`."""

import pytest
import torch

from tests.hf.tiny import transformers
from tests.nn.test_loaders import UNLIKE, build, tokens

pytestmark = pytest.mark.usefixtures("plain")


class Config(transformers.PreTrainedConfig):
    model_type = "own"


class Body(transformers.PreTrainedModel):
    config_class, base_model_prefix = Config, "body"

    def __init__(self, config, kind):
        super().__init__(config)
        self.mlp = build(kind)
        self.post_init()


class Whole(transformers.PreTrainedModel):
    config_class, base_model_prefix = Config, "body"

    def __init__(self, config, kind):
        super().__init__(config)
        self.body = Body(config, kind)
        self.post_init()


@pytest.mark.parametrize(("saved", "own"), [("fp8", "fp8"), ("qlora", "other qlora")])
def test_a_model_that_is_built_alike_gets_everything(saved, own, tmp_path):
    (source := Body(Config(), saved)).save_pretrained(tmp_path)
    loaded, x = Whole.from_pretrained(tmp_path, own).body.mlp, tokens()
    assert torch.equal(loaded(x), source.mlp(x))


@pytest.mark.parametrize(("saved", "own"), [*UNLIKE, ("plain", "fp8"), ("plain", "lora")])
def test_what_would_be_dropped_or_left_unset_is_refused(saved, own, tmp_path):
    Body(Config(), saved).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"quantize\(\)|add_lora\(\)"):
        Body.from_pretrained(tmp_path, own)


@pytest.mark.parametrize(("saved", "own"), [(Body, Whole), (Whole, Body)])
def test_the_base_models_prefix_hides_nothing(saved, own, tmp_path):
    saved(Config(), "lora").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="would drop"):
        own.from_pretrained(tmp_path, "plain")
