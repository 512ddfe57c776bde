import pytest

import moe


@pytest.fixture(autouse=True)
def registered():
    moe.register_transformers()
