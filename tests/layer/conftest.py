import pytest
import torch

from tests.layer.oracle import plain_path


@pytest.fixture
def plain():
    with plain_path():
        yield


@pytest.fixture(autouse=True)
def no_compiled_graphs():
    torch.compiler.reset()
