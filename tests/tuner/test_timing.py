"""The clock's graphs."""

import pytest
import torch

from tuner.timing import GraphClock

pytestmark = pytest.mark.gpu


def test_a_lap_keeps_the_tensors_that_its_graph_reads():
    out = torch.zeros(256, device="cuda")

    def contender():
        own = torch.ones_like(out)
        return lambda _: out.copy_(own)

    lap = GraphClock().record(contender(), 1)
    others = [torch.full_like(out, 7) for _ in range(64)]  # One would take a freed tensor's place.
    assert lap() > 0
    assert out.eq(1).all() and others[0].eq(7).all()
