import gc
import json
import os
import shutil
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.processes import first_on_path
from tuner.config.compose import compose_job
from tuner.serve.engines import ENGINES, Engine, Program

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

    for name in ("qwen3_30b", "gpt_oss_20b"):
        monkeypatch.setitem(ARCHITECTURES, name, {**ARCHITECTURES[name], "vocab_size": 512})


@pytest.fixture
def deployments(make_job):
    """A job's servers, with the settings that they would start with."""
    from tuner.serve.comparison import BackendComparison
    from tuner.serve.groups import form_groups

    def make(*overrides):
        found = BackendComparison(make_job(*overrides)).deployments
        form_groups([found])
        return found

    return make


@pytest.fixture
def real_benchmark(stand_in_server, monkeypatch):
    """Runs the server's own benchmark against the stand-in, and returns the figures."""
    from tuner.serve import client
    from tuner.serve.process import ServerProcess, free_ports

    monkeypatch.setattr(sys, "argv", [])
    for name in ("VLLM_HOST_IP", "no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")

    def run(deployment):
        (port,), path = free_ports(1), deployment.folder / "figures.json"
        words = deployment.serve_words(port)
        server = ServerProcess("stand_in", words, port, os.environ, deployment.log)
        try:
            server.wait_until_ready(60)
            words = [*deployment.bench_words(port, 4, 0), *deployment.saving_words(path)]
            client.run_module(deployment.engine.client.module, [*words, "--disable-tqdm"])
        finally:
            server.stop()
            gc.unfreeze()
        return deployment.figures(json.loads(path.read_bytes()))

    return run


class StandIn:
    def __init__(self, folder):
        self.site, self.pids = folder / "site", folder / "pids"
        (cli := self.site / "vllm/entrypoints/cli").mkdir(parents=True)
        (self.site / "vllm/__init__.py").touch()
        shutil.copy(Path(__file__).with_name("stand_in.py"), cli / "main.py")
        (self.site / "sglang").mkdir()
        (self.site / "sglang/__init__.py").touch()
        shutil.copy(cli / "main.py", self.site / "stand_in.py")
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
    """New processes find the stand-in as `vllm`, and under its own name."""
    found = StandIn(tmp_path)
    monkeypatch.setenv("PYTHONPATH", first_on_path(found.site))
    monkeypatch.setenv("STAND_IN_PIDS", str(found.pids))
    yield found
    assert not found.survivors()


@pytest.fixture
def stand_in(stand_in_server, monkeypatch):
    """So does the benchmark's worker."""
    monkeypatch.syspath_prepend(stand_in_server.site)
    program = Program("stand_in")  # Our launcher of SGLang would import torch.
    monkeypatch.setitem(ENGINES, "sglang", Engine("SGLang", program, program))
    return stand_in_server
