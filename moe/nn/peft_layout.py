"""One layer's adapters as PEFT lays them out for transformers' experts, and back.

PEFT stacks all experts' factors: A is [E * r, inputs], and B is [outputs, r * E] with the expert
varying fastest. It nests one wrapper for each weight, so the first has `base_layer` in its keys.
Where it takes a weight's outputs for its inputs, A and B trade places: they are swapped.

Files made for transformers 4 have a pair of factors for each linear layer of each expert.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.inputs import LoRA
from moe.nn.peft_config import NAME, AdapterConfig, Release
from moe.nn.peft_families import BlockLayout

_LINEARS = (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"))
Shape = tuple[int, int, int]  # E, outputs, inputs
Adapters = tuple[LoRA | None, LoRA | None]  # of gate_up and down


def swaps(release: Release, block: BlockLayout) -> bool:
    """Whether that release of PEFT swaps the factors of this family's experts."""
    if release < (0, 19, 0):
        takes_for_transposed = True
    elif release == (0, 19, 0):  # It read `is_transposed` the wrong way round.
        takes_for_transposed = not block.says_transposed
    else:
        takes_for_transposed = block.says_transposed
    return takes_for_transposed != bool(block.transposed)


def to_peft(experts: str, gate_up: LoRA, down: LoRA, swapped: bool) -> dict[str, Tensor]:
    """The tensors for the experts' module of that name."""
    tensors = {}
    for name, (a, b, _) in ((f"{experts}.base_layer", gate_up), (experts, down)):
        if swapped:
            a, b = b.mT, a.mT
        tensors[f"{name}.lora_A.weight"] = a.flatten(0, 1)
        tensors[f"{name}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1)
    return tensors


def from_peft(
    experts: str,
    tensors: dict[str, Tensor],
    config: AdapterConfig,
    shapes: dict[str, Shape],
    blocks: tuple[BlockLayout, ...],
) -> Adapters:
    """The adapters in the experts' module of that name. Their tensors are removed from `tensors`.

    Args:
        experts: The module's name.
        tensors: All of the file's.
        config: The file's.
        shapes: Of the two weights, by their names in transformers.
        blocks: The ways in which transformers may have stored those weights.
    """
    if f"{experts}.lora_A.weight" not in tensors:
        return _from_linears(experts, tensors, config, shapes)
    keys = dict(zip(shapes, (f"{experts}.base_layer", experts), strict=True))
    if f"{experts}.base_layer.lora_A.weight" not in tensors:
        keys = {name: experts for name in shapes if config.targets(f"{experts}.{name}")}
        if len(keys) != 1:
            raise ValueError(
                f"{experts} has one adapter, but target_parameters in {NAME} names {len(keys)} of "
                f"{' and '.join(shapes)}: save the adapters again"
            )
    pairs = {name: _pop_pair(tensors, key) for name, key in keys.items()}
    swapped = _is_swapped(experts, pairs, shapes, config, blocks)

    def unstack(name: str) -> LoRA:
        (a, b), count = pairs[name], shapes[name][0]
        if len(a) % count:
            raise ValueError(
                f"an adapter's {len(a)} rows do not split over {count} experts: load it into the "
                "model that it was trained on"
            )
        a = a.unflatten(0, (count, -1))
        if config.groups_b_by_expert(name):
            b = b.unflatten(1, (count, -1)).transpose(0, 1)
        else:
            b = b.unflatten(1, (-1, count)).permute(2, 0, 1)
        a, b = (b.mT, a.mT) if swapped else (a, b)
        return _adapter(a, b, shapes[name], f"{experts}.{name}", config)

    gate_up, down = (unstack(name) if name in pairs else None for name in shapes)
    return gate_up, down


def at_rank(adapter: LoRA, rank: int, scale: float) -> LoRA:
    """The same change of the weights, at another scale and padded with zeros to `rank`."""
    a, b, own = adapter
    more = rank - a.shape[1]
    b = b if own == scale else (b.float() * (own / scale)).to(b.dtype)
    return LoRA(F.pad(a, (0, 0, 0, more)), F.pad(b, (0, more)), scale)


def no_change(shape: Shape, like: LoRA) -> LoRA:
    """An adapter of rank 0."""
    count, outputs, inputs = shape
    return LoRA(like.a.new_zeros(count, 0, inputs), like.b.new_zeros(count, outputs, 0), like.scale)


def _pop_pair(tensors: dict[str, Tensor], key: str) -> tuple[Tensor, Tensor]:
    a, b = (tensors.pop(f"{key}.lora_{factor}.weight", None) for factor in "AB")
    if a is None or b is None or a.dim() != 2 or b.dim() != 2 or len(a) != b.shape[1]:
        raise ValueError(f"{key} lacks a matching lora_A and lora_B: save the adapters again")
    return a, b


def _is_swapped(
    experts: str,
    pairs: dict[str, tuple[Tensor, Tensor]],
    shapes: dict[str, Shape],
    config: AdapterConfig,
    blocks: tuple[BlockLayout, ...],
) -> bool:
    """The factors of a weight that is not square fit only one way. Otherwise the writer tells."""
    for name, (a, b) in pairs.items():
        _, outputs, inputs = shapes[name]
        if outputs != inputs:
            return (a.shape[1], len(b)) == (outputs, inputs)
    if (writers := config.writers()) is None:
        return False
    answers = {swaps(release, block) for release in writers for block in blocks}
    if len(answers) == 1:
        return answers.pop()
    remedy = (
        f'set "peft_version" in {NAME} to the release of PEFT that trained it'
        if len(writers) > 1
        else 'pass a model_type= that stores them alike: "qwen3_moe" for [E, outputs, inputs], '
        'or "gpt_oss" or "llama4" for [E, inputs, outputs]'
    )
    raise ValueError(
        f"the adapted weights of {experts} are square, and the file does not tell which side its "
        f"lora_A belongs to: {remedy}"
    )


def _adapter(a: Tensor, b: Tensor, shape: Shape, path: str, config: AdapterConfig) -> LoRA:
    rank = config.rank(path)
    if (found := (len(a), b.shape[1], a.shape[2])) != shape or a.shape[1] != rank:
        raise ValueError(
            f"{path}'s adapter has rank {a.shape[1]} and fits weights {list(found)}, not rank "
            f"{rank} and {list(shape)}: load it into the model that it was trained on"
        )
    return LoRA(a, b, config.scale(path))


def _from_linears(
    experts: str, tensors: dict[str, Tensor], config: AdapterConfig, shapes: dict[str, Shape]
) -> Adapters:
    count, hidden, inner = shapes["down_proj"]

    def stacked(names: tuple[str, str], outputs: int, inputs: int) -> LoRA | None:
        """An expert that the file leaves alone gets zeros."""
        shape, found = (1, outputs, inputs), {}
        for expert in range(count):
            paths = (f"{experts}.{expert}.{name}" for name in names)
            if path := next((path for path in paths if f"{path}.lora_A.weight" in tensors), None):
                a, b = _pop_pair(tensors, path)
                found[expert] = _adapter(a[None], b[None], shape, path, config)
        if not found:
            return None
        first, rank = found[min(found)], max(one.a.shape[1] for one in found.values())
        each = (found.get(expert) or no_change(shape, first) for expert in range(count))
        a_parts, b_parts, _ = zip(*(at_rank(one, rank, first.scale) for one in each), strict=True)
        return LoRA(torch.cat(a_parts), torch.cat(b_parts), first.scale)

    up, down = stacked(_LINEARS[1], inner, hidden), stacked(_LINEARS[2], hidden, inner)
    if "gate_up_proj" not in shapes:
        return up, down
    # Gate and up become one adapter of their ranks together, whose B is block diagonal.
    halves = [
        half._replace(b=F.pad(half.b, (0, 0, place * inner, inner - place * inner)))
        for place, half in enumerate((stacked(_LINEARS[0], inner, hidden), up))
        if half is not None
    ]
    if not halves:
        return None, down
    a_parts, b_parts, scales = zip(
        *(at_rank(half, half.a.shape[1], halves[0].scale) for half in halves), strict=True
    )
    return LoRA(torch.cat(a_parts, 1), torch.cat(b_parts, 2), scales[0]), down
