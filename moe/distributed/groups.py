"""A rank's place in a tensor- and expert-parallel layer, and collectives with their gradients."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from moe import torch_compat

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

EP_MODES = ("all_reduce", "all_to_all")
_Optional = TypeVar("_Optional", Tensor, Tensor | None)


class Group(NamedTuple):
    """A process group, held by name so that modules can be copied. By default, this rank alone."""

    name: str = ""
    rank: int = 0
    size: int = 1

    @staticmethod
    def of(group: "ProcessGroup | DeviceMesh | None", keyword: str) -> "Group":
        if group is None:
            return Group()
        if isinstance(group, torch.distributed.device_mesh.DeviceMesh):
            if group.ndim != 1:
                raise ValueError(
                    f"{keyword} is a mesh of {group.ndim} dimensions: pass one, as mesh['name']"
                )
            group = group.get_group()
        if not isinstance(group, torch.distributed.ProcessGroup):
            raise ValueError(
                f"{keyword}={group!r}: pass a ProcessGroup that holds this rank, or a DeviceMesh"
            )
        return Group(group.group_name, group.rank(), group.size())

    def members(self) -> set[int]:
        """The global ranks."""
        if self.size == 1:
            return {torch.distributed.get_rank()}
        group = torch_compat.resolve_process_group(self.name)
        return set(torch.distributed.get_process_group_ranks(group))

    def check_own(self) -> None:
        """Refuse another rank's pickle. Where the group does not exist, it can only be read."""
        try:
            group = torch_compat.resolve_process_group(self.name) if self.size > 1 else None
        except RuntimeError:
            return
        if group is not None and (group.rank(), group.size()) != (self.rank, self.size):
            raise ValueError(
                f"the MoELayer was pickled by rank {self.rank} of {self.size}, and this is rank "
                f"{group.rank()} of {group.size()}: give each rank its own file, or use "
                "torch.distributed.checkpoint"
            )

    def share(self, tensor: _Optional) -> _Optional:
        """Sum over the ranks the gradient of a tensor that all hold and each uses in part."""
        if self.size == 1 or not _trains(tensor):
            return tensor
        return _Share.apply(tensor, self.name)

    def once(self, bias: Tensor | None) -> Tensor | None:
        """Let only the first rank add a bias that all hold. Each still gets its gradient."""
        if bias is None or self.size == 1:
            return bias
        if _trains(bias):
            return self.share(bias) * (1 if self.rank == 0 else 0)
        return bias if self.rank == 0 else None

    def sum(self, tensor: Tensor, in_order: bool = False) -> Tensor:
        """The ranks' sum. They all go on to the same loss, so its gradient is not summed.

        `in_order` adds the terms in the order of the ranks. An all-reduce's order depends on the
        element's place in the tensor.
        """
        if self.size == 1:
            return tensor
        gathered = self.size if in_order and self.size > 2 else 0
        if tensor.requires_grad:
            return _Sum.apply(tensor, self.name, gathered)
        return _sum(tensor, self.name, gathered)

    def first(self, tensor: Tensor) -> Tensor:
        """The first rank's value."""
        return self.sum(tensor if self.rank == 0 else torch.zeros_like(tensor))

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with the first rank's. It travels as bytes, since gloo lacks fp8."""
        if self.size > 1:
            sent = torch_compat.broadcast(tensor.reshape(-1).view(torch.uint8), 0, self.name)
            tensor.copy_(torch_compat.wait_tensor(sent).view(tensor.dtype).view_as(tensor))

    def join(self, tensor: Tensor, dim: int, parts: int) -> Tensor:
        """The whole, from each rank's slice of its `parts` along `dim`. It has no gradient."""
        sent = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor  # gloo lacks fp8.
        slices = _gather(sent, self.name, self.size).view(tensor.dtype)
        slices = slices.unflatten(dim + 1, (parts, -1))
        return slices.movedim(0, dim + 1).flatten(dim, dim + 2)

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[r]` consecutive rows to each rank r, and get `received[r]` from it."""
        if rows.requires_grad:
            return _Exchange.apply(rows, sent, received, self.name)
        return _all_to_all(rows, sent, received, self.name)


@dataclass(frozen=True)
class Split:
    """`tp` splits the intermediate size, and `ep` the experts."""

    tp: Group
    ep: Group
    ep_mode: str

    @property
    def tp_rank(self) -> int:
        return self.tp.rank

    @property
    def tp_size(self) -> int:
        return self.tp.size

    @property
    def ep_rank(self) -> int:
        return self.ep.rank

    @property
    def ep_size(self) -> int:
        return self.ep.size

    @property
    def size(self) -> int:
        return self.tp.size * self.ep.size

    @property
    def token_group(self) -> Group:
        """The ranks that bring different tokens."""
        return self.ep if self.ep_mode == "all_to_all" else Group()

    def agree(self, tensor: Tensor) -> Tensor:
        """One value for all the ranks that hold the same tokens."""
        return self.tp.first(self.ep.first(tensor) if self.ep_mode == "all_reduce" else tensor)


def make_split(tp_group: Any, ep_group: Any, mesh: "DeviceMesh | None", ep_mode: str) -> Split:
    if ep_mode not in EP_MODES:
        raise ValueError(f"ep_mode={ep_mode!r} is unknown: use one of {', '.join(EP_MODES)}")
    if mesh is not None:
        names = getattr(mesh, "mesh_dim_names", None) or ()
        if tp_group is not None or ep_group is not None or not {"tp", "ep"} & set(names):
            raise ValueError(
                f"mesh has the dimensions {list(names)}: pass either a DeviceMesh with one named "
                "'tp' or 'ep', or tp_group and ep_group"
            )
        tp_group, ep_group = (mesh.get_group(n) if n in names else None for n in ("tp", "ep"))
    split = Split(Group.of(tp_group, "tp_group"), Group.of(ep_group, "ep_group"), ep_mode)
    if split.tp_size > 1 and split.ep_size > 1:
        common = sorted(split.tp.members() & split.ep.members())
        if len(common) > 1:
            raise ValueError(
                f"tp_group and ep_group both hold the ranks {common}: they must share only this "
                "one, as two dimensions of a mesh do"
            )
    return split


def _trains(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def add_in_order(terms: Tensor) -> Tensor:
    """`terms.sum(0)` from first to last. On a GPU, torch's order depends on the other sizes."""
    first, *others = terms.unbind()
    total = first.float()
    for term in others:
        total = total + term
    return total.to(terms.dtype)


def _gather(tensor: Tensor, group: str, size: int) -> Tensor:
    gathered = torch_compat.all_gather(tensor.contiguous()[None], size, group)
    return torch_compat.wait_tensor(gathered)


def _sum(tensor: Tensor, group: str, gathered: int) -> Tensor:
    if gathered:
        return add_in_order(_gather(tensor, group, gathered))
    return _all_reduce(tensor, group)


def _all_reduce(tensor: Tensor, group: str) -> Tensor:
    return torch_compat.wait_tensor(torch_compat.all_reduce(tensor.contiguous(), "sum", group))


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    arriving = torch_compat.all_to_all(rows.contiguous(), received, sent, group)
    return torch_compat.wait_tensor(arriving)


def _check_first_order() -> None:
    """Refuse `create_graph`: ranks would build different graphs, and their collectives hang."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(
            "a split MoELayer has no second derivative: leave out create_graph=True, or use a "
            "layer that is not split"
        )


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: str) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        _check_first_order()
        return _all_reduce(grad, ctx.group), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: str, gathered: int) -> Tensor:
        return _sum(tensor, group, gathered)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        _check_first_order()
        return grad, None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
        ctx.way_back = received, sent, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        _check_first_order()
        return _all_to_all(grad, *ctx.way_back), None, None, None
