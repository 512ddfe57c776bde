"""How transformers names and stores a `MoELayer`'s tensors. PEFT's files follow transformers."""

from dataclasses import dataclass

from moe.hf.config.families import find_family
from moe.nn.layer import MoELayer


@dataclass(frozen=True)
class BlockLayout:
    """One family's MoE block. Names are relative to it, and "^" stands for its decoder layer."""

    router: str = "gate"
    selection_bias: str = "gate.e_score_correction_bias"
    shared: str = "shared_experts"
    shared_gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    shared_down: str = "down_proj"
    # The routed experts are stored as [E, inputs, outputs]. None if that varies by release.
    transposed: bool | None = False
    # The experts' module tells PEFT so, through `is_transposed`.
    says_transposed: bool = False

    def names(self, layer: MoELayer) -> dict[str, tuple[str, ...]]:
        """By the layer's name for a tensor, the names of the tensors that its rows come from."""
        gated = layer.shared is None or layer.shared.parts == 2
        first = self.shared_gate_up if gated else ("up_proj",)
        linears = {
            "shared.gate_up": [f"{self.shared}.{name}" for name in first],
            "shared.down": [f"{self.shared}.{self.shared_down}"],
            "latent.down": ["fc1_latent_proj"],
            "latent.up": ["fc2_latent_proj"],
        }
        names: dict[str, tuple[str, ...]] = {
            "router.weight": (f"{self.router}.weight",),
            "router.bias": (f"{self.router}.bias",),
            "router.selection_bias": (self.selection_bias,),
            "shared.gate": ("shared_expert_gate.weight",),
        }
        for own, modules in linears.items():
            names[own] = tuple(f"{module}.weight" for module in modules)
            names[f"{own}_bias"] = tuple(f"{module}.bias" for module in modules)
        if self.transposed is not None:
            for own, name in zip(("gate_up", "down"), weight_names(layer), strict=True):
                names[f"experts.{own}"] = (f"experts.{name}",)
                names[f"experts.{own}_bias"] = (f"experts.{name}_bias",)
        return names


_GPT_OSS = BlockLayout("router", transposed=True, says_transposed=True)
_LLAMA4 = BlockLayout("router", shared="shared_expert", transposed=True)
_UNUSUAL = {
    "qwen2_moe qwen3_next qwen3_5_moe flint lara_mini": BlockLayout(shared="shared_expert"),
    "qwen3_vl_moe": BlockLayout(transposed=None),  # transformers 4 stored them transposed.
    "jamba": BlockLayout("router"),
    "granitemoe granitemoeshared granitemoehybrid granitemoe_swa": BlockLayout(
        "router",
        shared="^shared_mlp",
        shared_gate_up=("input_linear",),
        shared_down="output_linear",
    ),
    "hunyuan_v1_moe": BlockLayout("gate.wg", shared="shared_mlp"),
    "hy_v3 minimax_m2": BlockLayout(selection_bias="e_score_correction_bias"),
    "lfm2_moe": BlockLayout(selection_bias="expert_bias"),
    "minimax_m3 minimax_m3_vl": BlockLayout(shared_gate_up=("gate_up_proj",)),
    "gpt_oss": _GPT_OSS,
    "llama4": _LLAMA4,
}
_BLOCKS = {name: block for names, block in _UNUSUAL.items() for name in names.split()}
# A file is read under any family's names, including those of Step's own code.
ALL_BLOCKS = (BlockLayout(), *_UNUSUAL.values(), BlockLayout(shared="^share_expert"))


def find_block(model_type: str | None) -> BlockLayout | None:
    """None for a family whose block has not been compared with transformers'."""
    if not model_type:
        return None
    usual = BlockLayout() if find_family(model_type, ()) else None
    return _BLOCKS.get(model_type.removesuffix("_text"), usual)


def possible_blocks(
    layer: MoELayer, model_type: str | None, interleaved: bool | None
) -> tuple[BlockLayout, ...]:
    """A block for each way in which the routed experts may have been stored, the usual first."""
    if (block := find_block(model_type)) is not None:
        return (BlockLayout(), _LLAMA4) if block.transposed is None else (block,)
    # Of the blocks that the layer can compute, only Llama 4's weighs the experts' inputs.
    if layer.experts.weight_on_input:
        return (_LLAMA4,)
    if interleaved:
        return (_GPT_OSS,)
    if layer.experts.down_bias is not None or model_type:
        return BlockLayout(), _GPT_OSS
    return (BlockLayout(),)


def interleaves(layer: MoELayer, model_type: str | None, interleaved: bool | None) -> bool:
    """Whether the rows of transformers' `gate_up_proj` alternate gate, up."""
    experts = layer.experts
    if interleaved is None and model_type and (family := find_family(model_type, ())):
        interleaved = family.interleaved
    if interleaved is None and experts.parts == 2 and experts.gate_up_bias is not None:
        raise ValueError(
            "PEFT's files do not say in which order gate and up rows come: pass interleaved=True "
            "for gpt-oss, and False for a model whose gate rows come first"
        )
    return bool(interleaved) and experts.parts == 2


def weight_names(layer: MoELayer) -> tuple[str, str]:
    return "gate_up_proj" if layer.experts.parts == 2 else "up_proj", "down_proj"


def join(block: str, name: str) -> str:
    """The full name of something in the block of that name, or beside it."""
    if name.startswith("^"):
        block, name = block.rpartition(".")[0], name[1:]
    return f"{block}.{name}" if block else name
