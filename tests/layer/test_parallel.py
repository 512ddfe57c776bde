"""Real processes: over NCCL if each can have a GPU, else over gloo on the CPU.

Starting them takes longer than any case, so one test runs all the cases of a world size.
"""

import pytest
import torch.multiprocessing as mp

from tests.layer import ranks


@pytest.mark.parametrize("size", ranks.CASES)
def test_split_layers_match_one_process(size, tmp_path):
    mp.spawn(ranks.main, (size, tmp_path), size)
    passed = (tmp_path / "passed.txt").read_text().splitlines()
    assert len(passed) == sum(map(len, ranks.CASES[size].values()))
