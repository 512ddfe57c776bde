import shutil
import time
from pathlib import Path

import psutil
import pytest

from tests.support.processes import first_on_path
from tuner.config.compose import compose_job

TINY = (
    "mode=serve serve.engine=vllm serve.device=cpu model=qwen3_30b serve.layers=2 "
    "serve.input_len=12 serve.output_len=4 serve.concurrency=[1,4]"
)


@pytest.fixture
def make_job(tmp_path):
    def make(*overrides):
        given = dict(word.split("=", 1) for word in (*TINY.split(), f"out={tmp_path}", *overrides))
        return compose_job([f"{key}={value}" for key, value in given.items() if value])

    return make


@pytest.fixture(autouse=True)
def small_vocabulary(monkeypatch):
    from tuner.serve.architectures import ARCHITECTURES

    qwen = {**ARCHITECTURES["qwen3_30b"], "vocab_size": 512}
    monkeypatch.setitem(ARCHITECTURES, "qwen3_30b", qwen)


class StandIn:
    def __init__(self, folder):
        self.site, self.pids = folder / "site", folder / "pids"
        (cli := self.site / "vllm/entrypoints/cli").mkdir(parents=True)
        (self.site / "vllm/__init__.py").touch()
        shutil.copy(Path(__file__).with_name("stand_in.py"), cli / "main.py")
        self.pids.touch()

    def started(self):
        return [int(word) for word in self.pids.read_text().split()]

    def survivors(self):
        """SIGKILL takes a moment to land."""
        for _ in range(200):
            if not (alive := list(filter(_is_running, self.started()))):
                break
            time.sleep(0.05)
        return alive


def _is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def stand_in_server(tmp_path, monkeypatch):
    """New processes find the stand-in as `vllm`."""
    found = StandIn(tmp_path)
    monkeypatch.setenv("PYTHONPATH", first_on_path(found.site))
    monkeypatch.setenv("STAND_IN_PIDS", str(found.pids))
    yield found
    assert not found.survivors()


@pytest.fixture
def stand_in(stand_in_server, monkeypatch):
    """So does the benchmark's worker."""
    monkeypatch.syspath_prepend(stand_in_server.site)
    return stand_in_server
