"""Where a rank's tensor lies in the whole one, told in a way that torch's checkpoints follow.

A DTensor cannot say it: under tensor parallelism a rank holds two separate runs of `gate_up`'s
rows, one from each half.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from moe.distributed.groups import Group
from moe.formats.weight import shard as take_slice
from moe.torch_compat import GATHER_STATE_DICT, intercept, make_wrapper_subclass


class Cut(NamedTuple):
    """Slice `rank` of `ranks` along `dim`, from each of the `parts` that make it up.

    With 0 parts, the ranks hold different tensors whose places in a whole one are not known.
    """

    dim: int
    rank: int
    ranks: int
    parts: int = 1


Cuts = tuple[Cut, ...]
_PART = (
    "was given one rank's part of a split tensor: use its .local, or gather it with .full_tensor() "
    "or get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))"
)


def unplaced(cuts: Cuts) -> Cuts:
    return tuple(cut._replace(parts=0) for cut in cuts)


def _check_placed(cuts: Cuts) -> None:
    if not all(cut.parts for cut in cuts):
        raise ValueError(
            "this state differs between the ranks of a split MoELayer, and is not laid out as its "
            "parameters are: torch.save(optimizer.state_dict()) on each rank, to a file of its own"
        )


def whole_shape(shape: tuple[int, ...], cuts: Cuts) -> torch.Size:
    ranks = {cut.dim: cut.ranks for cut in cuts}
    return torch.Size(length * ranks.get(dim, 1) for dim, length in enumerate(shape))


def pieces(tensor: Any, cuts: Cuts) -> Iterator[tuple[torch.Size, Tensor]]:
    """Views of all that this process holds of `tensor`, each with its offset in the whole."""
    _check_placed(cuts)
    held, origin = tensor.detach(), (0,) * tensor.dim()
    if hasattr(held, "to_local"):  # FSDP has split it further.
        held, origin = held.to_local(), held.__create_chunk_list__()[0].offsets
    by_dim = {cut.dim: cut for cut in cuts}
    runs = [
        _runs(by_dim.get(dim, Cut(dim, 0, 1)), length, origin[dim], held.shape[dim])
        for dim, length in enumerate(tensor.shape)
    ]
    for box in itertools.product(*runs):
        yield torch.Size(offset for offset, _ in box), held[tuple(run for _, run in box)]


def _runs(cut: Cut, length: int, first: int, count: int) -> Iterator[tuple[int, slice]]:
    """The offset in the whole, and the slice, of each run among the indices that are held.

    These are `count` of the rank's `length`, from `first` on.
    """
    width = length // cut.parts
    for part in range(cut.parts):
        start, stop = max(part * width, first), min((part + 1) * width, first + count)
        if start < stop:
            offset = (part * cut.ranks + cut.rank) * width + start - part * width
            yield offset, slice(start - first, stop - first)


class Shard(Tensor):
    """A state dict's entry for a split tensor. It has the whole shape, and holds `local`."""

    local: Tensor
    cuts: Cuts
    groups: tuple[Group, ...]  # The group behind each cut. A file does not keep them.

    def __new__(cls, local: Tensor, cuts: Cuts, groups: tuple[Group, ...] = ()) -> "Shard":
        shape = whole_shape(local.shape, cuts)
        shard = make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        shard.local, shard.cuts, shard.groups = local, cuts, groups
        return shard

    def full_tensor(self) -> Tensor:
        """The whole tensor. All ranks that hold a part of it call this together."""
        _check_placed(self.cuts)
        if not self.groups:
            raise ValueError("this part came from a file: load it into its layer, and gather that")
        whole = self.local.detach()
        whole = whole.full_tensor() if hasattr(whole, "full_tensor") else whole
        for group, cut in zip(self.groups, self.cuts, strict=True):
            whole = group.join(whole, cut.dim, cut.parts)
        return whole

    def storage(self) -> NoReturn:
        """safetensors asks for this, and would otherwise fail on a storage that holds nothing."""
        raise TypeError(f"storage() {_PART}")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Shard({list(self.local.shape)} of {list(self.shape)}, {self.dtype}, {self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rebuild, (self.local, [tuple(cut) for cut in self.cuts])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only what checkpoints do to their tensors: make, move and fill copies."""
        aten, (shard, *rest) = torch.ops.aten, args
        copies = (aten.detach, aten.clone, aten._to_copy, aten.empty_like, aten.zeros_like)
        if op.overloadpacket in copies:
            return Shard(op(shard.local, *rest, **kwargs or {}), shard.cuts, shard.groups)
        if op is aten.new_empty.default and rest[0] in ([], list(shard.shape)):  # for async_save
            empty = op(shard.local, shard.local.shape, **kwargs or {})
            return Shard(empty, shard.cuts, shard.groups)
        if op is aten.copy_.default and isinstance(shard, Shard):
            shard.local.copy_(unwrap(rest[0], shard.cuts, "the source"))
            return shard
        map_tensors(lambda tensor: _check_placed(getattr(tensor, "cuts", ())), args)
        raise TypeError(f"{op} {_PART}")

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        return [ChunkStorageMetadata(at, view.shape) for at, view in pieces(self.local, self.cuts)]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return dict(pieces(self.local, self.cuts))[index.offset]


def _rebuild(local: Tensor, cuts: list[tuple[int, int, int, int]]) -> Shard:
    return Shard(local, tuple(Cut(*cut) for cut in cuts))


def unwrap(value: Any, cuts: Cuts, name: str) -> Any:
    """The tensor in a `Shard`, which must be this rank's; anything else as it is."""
    if not isinstance(value, Shard):
        return value
    if value.cuts != cuts:
        raise ValueError(
            f"{name} is another rank's part, {value.cuts}, and this one's is {cuts}: use "
            "torch.distributed.checkpoint or full_state_dict=True to save for another split"
        )
    return value.local


def shape_of(tensor: Tensor) -> torch.Size:
    """ZeRO-3 empties a parameter between its uses, and keeps the shape beside it."""
    return getattr(tensor, "ds_shape", tensor.shape)


def own_part(value: Any, like: Tensor, cuts: Cuts, name: str) -> Any:
    """What the tensor `like` can be filled from, given this rank's part or the whole."""
    value, shape = unwrap(value, cuts, name), shape_of(like)
    if not isinstance(value, Tensor):
        return value
    if cuts and value.shape == whole_shape(shape, cuts):
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        for cut in cuts:
            value = take_slice(value, *cut)
    if hasattr(like, "placements") and not hasattr(value, "placements") and value.shape == shape:
        from torch.distributed.tensor import distribute_tensor

        mesh = like.device_mesh  # type: ignore[attr-defined]
        return distribute_tensor(value.detach(), mesh, like.placements, src_data_rank=None)
    return value


def map_tensors(change: Callable[[Tensor], Any], state: Any) -> Any:
    """A copy of nested dicts and lists, whose tensors have passed through `change`."""
    if isinstance(state, dict):
        return {key: map_tensors(change, value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map_tensors(change, value) for value in state)
    return change(state) if isinstance(state, Tensor) else state


def install() -> None:
    intercept(GATHER_STATE_DICT, _gather, "full_state_dict=True on a split layer")


def _gather(gather: Callable[..., Any], state_dict: Any, **options: Any) -> Any:
    """For `full_state_dict=True`, which by itself gathers only torch's own kinds of tensor."""

    def whole(tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor, Shard):
            return tensor
        tensor, keepers = tensor.full_tensor(), options.get("ranks_only")
        if keepers and torch.distributed.get_rank() not in keepers:
            return None
        return tensor.cpu() if options.get("cpu_offload") else tensor

    return gather(map_tensors(whole, state_dict), **options)


# Saved files name it by this path, and torch.load looks safe globals up by that name.
_rebuild.__module__ = "moe.shards"
torch.serialization.add_safe_globals([_rebuild])
