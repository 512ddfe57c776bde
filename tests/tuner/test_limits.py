"""Past a limit, input is refused at once. Below it, the work grows linearly."""

import json
import sys

import pytest
import torch

from moe.tables import lookup
from moe.tables.server_names import VLLM
from moe.tables.table import table_name
from moe.tiles.gpu import INTERPRETER
from tests.support.paths import ROOT
from tests.support.processes import run_python
from tests.tuner.fakes import LAYER
from tests.tuner.targets.common import ENTRY
from tuner.config.job import split_shape
from tuner.config.limits import RANGES
from tuner.workload.recorded import read_ids

SHAPE = split_shape(LAYER, "bf16")


def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    for suffix in ("json", "pt"):
        with (tmp_path / f"huge.{suffix}").open("wb") as file:
            file.truncate(8 * 2**30)  # It takes no space.
    (tmp_path / "deep.json").write_text("[" * 100_000)
    (tmp_path / "nested.json").write_text('{"a":' * 101 + "1" + "}" * 101)
    (tmp_path / "line.csv").write_text("1," * 40_000)
    torch.save(torch.zeros(1, 8, dtype=torch.int8).expand(2**34, 8), tmp_path / "expanded.pt")
    huge = "9" * 20
    cases = [
        *(f"hf_model={tmp_path}/{name}.json" for name in ("huge", "deep", "nested")),
        *(f"model=glm45 routing={tmp_path}/{n}" for n in ("huge.pt", "line.csv", "expanded.pt")),
        f"model=glm45 target=vllm server.start={tmp_path}/deep.json",
        "model=glm45 target=vllm replay=/dev/zero",
        *(f"model=glm45 {name}={huge}" for name in ("batch_sizes", "model.hidden_size", "workers")),
        f"model=glm45 batch_sizes={'[' * 5000}",
        f"model=glm45 out={'a' * 20_000}",
        "model=glm45 --multirun seed=range(0,1000000000)",
    ]
    commands = [["mode=plan", "hw=h100", f"out={tmp_path}/out", *case.split()] for case in cases]
    (tmp_path / "commands").write_text(json.dumps(commands))
    output = run_python("-m", "tests.tuner.capped", tmp_path / "commands")
    for case, (status, error) in zip(cases, json.loads(output.splitlines()[-1]), strict=True):
        assert status == 1 and error.count("\n") == 1 and "limit of" in error, (case[:99], error)


def test_the_ranges_are_those_in_the_docs():
    rows = (ROOT / "docs" / "limits.md").read_text().splitlines()
    for name, (least, most) in RANGES.items():
        assert any(f"`{name}`" in row and f"{least:,} to {most:,}" in row for row in rows), name


def lines_run(work):
    """A measure of Python's work that, unlike a time, is the same on every run."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def table(folder, count):
    configs = {str(n): {"up": ENTRY, "down": ENTRY} for n in range(1, count)}
    body = {"format_version": 1, "configs": configs}
    (folder / table_name(SHAPE, INTERPRETER)).write_text(json.dumps(body))


def server_file(folder, count):
    body = {str(n): ENTRY for n in range(1, count)}
    (folder / VLLM.file_name(SHAPE, INTERPRETER.name)).write_text(json.dumps(body))


@pytest.mark.filterwarnings("ignore:.* was tuned with Triton")
@pytest.mark.parametrize("write", [table, server_file])
def test_a_tuned_file_takes_linear_work_to_read_and_to_warm_up(tmp_path, write):
    def work():
        with lookup.tables_from([tmp_path], shipped=False):
            counts = lookup.token_counts(SHAPE, INTERPRETER)
            assert all(
                lookup.tuned_tiles(SHAPE, n, INTERPRETER) for n in counts[: len(counts) // 2]
            )

    lines = [write(tmp_path, count) or lines_run(work) for count in (100, 800)]
    assert lines[1] < 9 * lines[0]


def test_a_routing_file_takes_linear_work(tmp_path):
    lines = []
    for count in (200, 1600):
        (path := tmp_path / f"{count}.csv").write_text("1,3\n" * count)
        lines.append(lines_run(lambda path=path: read_ids(path)))
    assert lines[1] < 9 * lines[0]
