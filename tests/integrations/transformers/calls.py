"""What the tests of the plug-in share."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.hf.tiny import EXPERTS


class Calls(TorchDispatchMode):
    """The arguments of each forward call of our operator."""

    def __init__(self):
        super().__init__()
        self.arguments = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "moe" and "backward" not in operator.name():
            self.arguments.append(args)
        return operator(*args, **(kwargs or {}))

    def saw(self, weight):
        """Whether the kernels got that very memory."""
        tensors = (arg for args in self.arguments for arg in args if isinstance(arg, torch.Tensor))
        return any(tensor.data_ptr() == weight.data_ptr() for tensor in tensors)


def routing(tokens, device, experts=EXPERTS):
    topk_weights, ids = torch.rand(tokens, experts, device=device).topk(2)
    return ids, topk_weights
