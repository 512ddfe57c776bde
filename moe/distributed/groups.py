"""A rank's place in a tensor- and expert-parallel layer, and collectives with their gradients."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

EP_MODES = ("all_reduce", "all_to_all")
_COLLECTIVES = torch.ops._c10d_functional
_Optional = TypeVar("_Optional", Tensor, Tensor | None)


class Group(NamedTuple):
    """A process group, by name so that modules can be copied. The default is this rank alone."""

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

    def share(self, tensor: _Optional) -> _Optional:
        """For a tensor that all ranks hold and each uses in part: its gradient is their sum."""
        if self.size == 1 or not _trains(tensor):
            return tensor
        return _Share.apply(tensor, self.name)

    def once(self, bias: Tensor | None) -> Tensor | None:
        """For a bias that all ranks hold: each gets its gradient, but only the first adds it."""
        if bias is None or self.size == 1:
            return bias
        if _trains(bias):
            return self.share(bias) * (1 if self.rank == 0 else 0)
        return bias if self.rank == 0 else None

    def sum(self, tensor: Tensor) -> Tensor:
        """The ranks' sum. They all go on to the same loss, so its gradient is not summed."""
        if self.size == 1:
            return tensor
        if tensor.requires_grad:
            return _Sum.apply(tensor, self.name)
        return _all_reduce(tensor, self.name)

    def first(self, tensor: Tensor) -> Tensor:
        """The first rank's value."""
        return self.sum(tensor if self.rank == 0 else torch.zeros_like(tensor))

    def gather(self, tensor: Tensor) -> Tensor:
        """[...] -> [ranks, ...], without a gradient."""
        gathered = _COLLECTIVES.all_gather_into_tensor(tensor[None], self.size, self.name)
        return _COLLECTIVES.wait_tensor(gathered)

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
        common = sorted(_ranks(tp_group) & _ranks(ep_group))
        if len(common) > 1:
            raise ValueError(
                f"tp_group and ep_group both hold the ranks {common}: they must share only this "
                "one, as two dimensions of a mesh do"
            )
    return split


def _trains(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _ranks(group: Any) -> set[int]:
    group = group.get_group() if hasattr(group, "get_group") else group
    return set(torch.distributed.get_process_group_ranks(group))


def _all_reduce(tensor: Tensor, group: str) -> Tensor:
    return _COLLECTIVES.wait_tensor(_COLLECTIVES.all_reduce(tensor.contiguous(), "sum", group))


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    arriving = _COLLECTIVES.all_to_all_single(rows.contiguous(), received, sent, group)
    return _COLLECTIVES.wait_tensor(arriving)


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: str) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return _all_reduce(grad, ctx.group), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: str) -> Tensor:
        return _all_reduce(tensor, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return grad, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
        ctx.way_back = received, sent, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return _all_to_all(grad, *ctx.way_back), None, None, None
