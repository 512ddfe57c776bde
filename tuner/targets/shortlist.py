"""Which of this library's tiles a search times."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from moe.tables.lookup import shipped_tiles
from moe.tiles.cost import predict_us
from moe.tiles.gpu import Gpu
from moe.tiles.ranking import RankedTiles, best, default_tiles, families, is_proven
from moe.tiles.tile import Tile
from tuner.config.job import Job
from tuner.targets.base import Cell

_FAR_BEHIND = 1.6  # A pass predicted to take this many times as long as the best is not tried.
_SIBLING_HANDICAP = 1.025


class TileSet(dict[str, Tile]):
    """A tile for each GEMM of a pass. It is never changed, so it can be a key."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __str__(self) -> str:
        return "; ".join(f"{name}: {tile}" for name, tile in self.items())

    @property
    def sorts(self) -> bool:
        return next(iter(self.values())).sorts

    def swapped(self, name: str, tile: Tile) -> "TileSet":
        return TileSet({**self, name: tile})


class _Rival(NamedTuple):
    """A family's best tiles, called its head, with one of them changed."""

    us: float  # predicted
    head: TileSet
    tile: Tile


def shortlists(job: Job, cell: Cell, places: int) -> list[RankedTiles]:
    """The tile families, cut down to `places` tiles for each GEMM. The default's are kept.

    Kernels that have never run on such a GPU are listed only if it is here to check them.
    """
    shape, gpu, (tokens, pass_name) = job.shape, job.gpu, cell

    def predicted(choice: TileSet) -> float:
        return predict_us(choice, shape, tokens, gpu)

    default = TileSet(default_tiles(shape, tokens, gpu, pass_name))
    found = families(shape, tokens, gpu, pass_name, unproven=bool(job.device))
    heads = {TileSet(best(family)): family for family in found}
    heads = {default if h.sorts == default.sorts else h: f for h, f in heads.items()}
    known = list(map(TileSet, shipped_tiles(shape, tokens, gpu, pass_name))) if job.device else []
    limit, won = _FAR_BEHIND * predicted(default), {choice.sorts for choice in known}
    order = sorted(heads, key=lambda head: head != default)
    live = [head for head in order if predicted(head) <= limit or head.sorts in won]
    lists = {head: {name: [head[name]] for name in head} for head in live[:places]}
    for name in default:
        rivals = sorted(
            (
                _Rival(predicted(head.swapped(name, tile)), head, tile)
                for head in lists
                for tile in heads[head][name]
            ),
            key=lambda rival: rival.us,
        )
        picks = [
            *((h, choice[name]) for choice in known for h in lists if h.sorts == choice.sorts),
            *((r.head, r.tile) for r in _in_order(rivals, [h[name] for h in lists], gpu, limit)),
        ]
        fresh = [(head, tile) for head, tile in dict.fromkeys(picks) if tile != head[name]]
        for head, tile in fresh[: places - len(lists)]:
            lists[head][name].append(tile)
    return [{name: tuple(tiles) for name, tiles in each.items()} for each in lists.values()]


def diagonal(family: RankedTiles) -> Iterator[TileSet]:
    """All GEMMs' best tiles, then their second best, and so on."""
    for rank in range(max(map(len, family.values()))):
        yield TileSet({name: tiles[min(rank, len(tiles) - 1)] for name, tiles in family.items()})


def _in_order(
    rivals: list[_Rival], listed: Sequence[Tile], gpu: Gpu, limit: float
) -> Iterator[_Rival]:
    """The best of each kernel kind, whatever is predicted of it; then the others.

    The cost model was never fitted to tiles that are not proven, so they get every second place.
    """
    kinds = {tile.kernel for tile in listed}
    for rival in rivals:
        if rival.tile.kernel not in kinds:
            kinds.add(rival.tile.kernel)
            yield rival
    rest = [rival for rival in rivals if rival.tile not in listed]
    near = [rival for rival in rest if rival.us <= limit and is_proven(rival.tile, gpu)]
    new = [rival for rival in rest if not is_proven(rival.tile, gpu)]
    for pair in zip_longest(_varied(near), _varied(new)):
        yield from filter(None, pair)


def _varied(rivals: list[_Rival]) -> list[_Rival]:
    """Best first, with a penalty on similar tiles, since the model errs alike on those."""
    earlier: Counter[Hashable] = Counter()
    handicapped = []
    for rival in rivals:
        kind = rival.tile.variety
        handicapped.append(rival._replace(us=rival.us * _SIBLING_HANDICAP ** earlier[kind]))
        earlier[kind] += 1
    return sorted(handicapped, key=lambda rival: rival.us)
