"""The two parts of a training loop that must know which parameters are split over ranks."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moe.distributed.groups import Group, Split
from moe.distributed.shards import Cuts, Shard, unwrap
from moe.distributed.split_module import SplitModule

_WHOLE = Split(Group(), Group(), "all_reduce"), ()


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Clip the gradients' 2-norm, and return it, for a `model` that holds split `MoELayer`s.

    torch's function would see this rank's experts only. Ranks would then clip by different factors,
    and their copies of the other parameters would drift apart.
    """
    layouts, alike = _layouts(model), defaultdict(list)
    for parameter in model.parameters():
        if (grad := parameter.grad) is not None:
            split, cuts = layouts.get(parameter, _WHOLE)
            copies = split.size // math.prod(cut.ranks for cut in cuts)
            alike[split, copies, getattr(grad, "device_mesh", None)].append(parameter)
    total = torch.zeros(())
    for (split, copies, mesh), parameters in alike.items():
        grads: list[Any] = [parameter.grad for parameter in parameters]
        norm: Any = nn.utils.get_total_norm(grads)
        norm = norm if mesh is None else norm.full_tensor()  # FSDP has split them further.
        total = total + split.tp.sum(split.ep.sum(norm.float().square() / copies))
    total = total.sqrt()
    for parameters in alike.values():
        nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total


class OptimizerState:
    """Stands for `optimizer` in a checkpoint of a `model` that holds split `MoELayer`s.

    The optimiser's own state dict does not say that ranks hold different experts, so a checkpoint
    would keep one rank's moments for all.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.model, self.optimizer = model, optimizer

    def state_dict(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        def wrap(value: Tensor, parameter: Tensor, cuts: Cuts, name: str) -> Tensor:
            if value.shape != parameter.shape:
                raise ValueError(
                    f"{name} has shape {list(value.shape)}, not its parameter's "
                    f"{list(parameter.shape)}: save this optimiser's state rank by rank"
                )
            return Shard(value, cuts)

        return self._convert(get_optimizer_state_dict(self.model, self.optimizer), wrap)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

        local = self._convert(state, lambda value, _, cuts, name: unwrap(value, cuts, name))
        set_optimizer_state_dict(self.model, self.optimizer, local)

    def _convert(self, state: Any, change: Callable[..., Tensor]) -> dict[str, Any]:
        """A copy of `state` in which the split parameters' tensors have passed through `change`."""
        layouts = _layouts(self.model)
        entries = {name: dict(entry) for name, entry in state["state"].items()}
        for named, held in zip(state["param_groups"], self.optimizer.param_groups, strict=True):
            for name, parameter in zip(named["params"], held["params"], strict=True):
                _, cuts = layouts.get(parameter, _WHOLE)
                for key, value in entries.get(name, {}).items():
                    if cuts and isinstance(value, Tensor) and value.dim():
                        entries[name][key] = change(value, parameter, cuts, f"{name}.{key}")
        return state | {"state": entries}


def _layouts(model: nn.Module) -> dict[Tensor, tuple[Split, Cuts]]:
    return {
        parameter: (module.split, module.cuts(name))
        for module in model.modules()
        if isinstance(module, SplitModule)
        for name, parameter in module.named_parameters(recurse=False)
    }
