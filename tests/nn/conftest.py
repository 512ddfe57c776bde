import pytest
import torch


@pytest.fixture(autouse=True)
def no_compiled_graphs():
    torch.compiler.reset()
