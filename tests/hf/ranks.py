"""Loading needs no communication, so one process can stand for any rank."""

from unittest import mock

from moe import MoELayer
from moe.distributed.groups import Group, Split


def load_as_rank(folder, layer, tp=(0, 1), ep=(0, 1)):
    """`tp` and `ep` are (rank, ranks)."""
    split = Split(Group("", *tp), Group("", *ep), "all_reduce")
    with mock.patch("moe.nn.layer.make_split", return_value=split):
        return MoELayer.from_pretrained(folder, layer)
