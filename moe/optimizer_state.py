"""An optimiser's state as torch.distributed.checkpoint must see it when layers are split."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from moe.module import SplitModule
from moe.shards import Cuts, Shard, unwrap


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
        cuts_of = {
            parameter: module.cuts(name)
            for module in self.model.modules()
            if isinstance(module, SplitModule)
            for name, parameter in module.named_parameters(recurse=False)
        }
        entries = {name: dict(entry) for name, entry in state["state"].items()}
        for named, held in zip(state["param_groups"], self.optimizer.param_groups, strict=True):
            for name, parameter in zip(named["params"], held["params"], strict=True):
                for key, value in entries.get(name, {}).items():
                    if (
                        (cuts := cuts_of.get(parameter))
                        and isinstance(value, Tensor)
                        and value.dim()
                    ):
                        entries[name][key] = change(value, parameter, cuts, f"{name}.{key}")
        return state | {"state": entries}
