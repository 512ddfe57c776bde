"""The two launcher presets, on this machine."""

import itertools
import json

import pytest

from tests.support.processes import run_python
from tests.tuner.targets.common import TRIALS
from tuner.cli.sweep import visible_gpus

SWEEP = (
    *("-m", "tuner", "--multirun", "model=qwen3_235b", "tp=4", "dtype=bf16,fp8", "hw=h100"),
    *("target=vllm", f"replay='{TRIALS}'", "batch_sizes=8"),
)
CLAIMING = """
import json, os, time, joblib
from tuner.cli.sweep import claim_gpu

def hold_a_gpu():
    with claim_gpu():
        start = time.monotonic()
        time.sleep(0.1)
        return os.environ["CUDA_VISIBLE_DEVICES"], start, time.monotonic()

print(json.dumps(joblib.Parallel(3, batch_size=1)(joblib.delayed(hold_a_gpu)() for _ in range(8))))
"""


def test_jobs_never_share_a_gpu_even_with_more_workers_than_gpus(tmp_path):
    pytest.importorskip("joblib")
    output = run_python("-c", CLAIMING, CUDA_VISIBLE_DEVICES="3,5", TMPDIR=str(tmp_path))
    jobs = sorted(json.loads(output.splitlines()[-1]))
    assert len(jobs) == 8
    assert {gpu for gpu, _, _ in jobs} <= {"3", "5"}
    for (gpu, _, end), (next_gpu, start, _) in itertools.pairwise(jobs):
        assert gpu != next_gpu or end <= start


@pytest.mark.parametrize(
    ("value", "names"),
    [("0,-1,1", ["0"]), ("2, 3,x,4", ["2", "3"]), ("0,,1", ["0"]), ("GPU-8a,1", ["GPU-8a", "1"])],
)
def test_the_list_of_gpus_ends_at_the_first_invalid_entry(monkeypatch, value, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert visible_gpus()[1] == names


def test_the_joblib_preset_starts_a_worker_for_each_gpu(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    arguments = *SWEEP, "hydra/launcher=gpus", f"out={tmp_path}"
    output = run_python(*arguments, CUDA_VISIBLE_DEVICES="13,15", TMPDIR=str(tmp_path))
    assert "n_jobs=2" in output
    assert len(list(tmp_path.glob("tuned/vllm/E=*.json"))) == 2


def test_the_slurm_preset_asks_for_one_gpu_a_job():
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    output = run_python(
        "-m", "tuner", "hydra/launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher"
    )
    assert "SlurmLauncher" in output
    assert "gpus_per_node: 1" in output


def test_jobs_survive_submitits_pickling(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    run_python(*SWEEP, "hydra/launcher=submitit_local", f"out={tmp_path}")
    assert len(list(tmp_path.glob("tuned/vllm/E=*.json"))) == 2
