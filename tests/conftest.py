"""Without a GPU the kernels run in Triton's interpreter, which is chosen before Triton loads."""

import gc
import os
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--download", action="store_true", help="run the tests that fetch a model")
    parser.addoption("--fail-on-skip", action="store_true", help="fail a test that skips")


def pytest_configure(config):
    """`-n` honours `xdist_group`. `--dist` in addopts would make pytest-xdist a requirement."""
    if config.getoption("dist", None) == "load":
        config.option.dist = "loadgroup"
    if hasattr(config, "workerinput"):
        config.option.loadgroup = True


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all that the tests have imported.


def pytest_unconfigure():
    gc.unfreeze()  # Triton 3.9 reports the objects that are never collected as leaks.


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_skipped((yield), collector)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _failed_if_skipped((yield), item)


def _failed_if_skipped(report, node):
    expected = hasattr(report, "wasxfail") or node.get_closest_marker("may_skip")
    if report.skipped and node.config.getoption("--fail-on-skip") and not expected:
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]} (--fail-on-skip)"
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("download") and not item.config.getoption("--download"):
        pytest.skip("pass --download to fetch the model")
    for server in ("vllm", "sglang"):
        if item.get_closest_marker(server) and find_spec(server) is None:
            pytest.skip(f"needs {server}: see .ci/install-{server}")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """Where the real kernels run: the GPU if there is one, else the interpreter."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def plain():
    """CPU tensors run plain PyTorch."""
    from tests.support.oracle import plain_path  # It imports Triton.

    with plain_path():
        yield
