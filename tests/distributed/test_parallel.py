"""Real processes: over NCCL if each can have a GPU, else over gloo on the CPU.

Starting them takes longer than any case, so one set of processes runs all the selected cases of a
world size, and each test reports one of them.
"""

from functools import cache

import pytest
import torch.multiprocessing as mp

from tests.distributed import ranks, titan, tools

CASES = [
    pytest.param(
        size,
        names,
        case,
        id=f"{size}-{names.replace(' ', '_')}-{case.__name__}",
        marks=[
            pytest.mark.xdist_group(f"{size}_ranks"),
            *[titan.NEEDED] * (case in titan.CASES),
            *tools.NEEDS_DEEPSPEED * (case is tools.under_deepspeed),
        ],
    )
    for size, meshes in ranks.CASES.items()
    for names, cases in meshes.items()
    for case in cases
]


def run_cases(size, cases, new_folder):
    """Each case's error, or None. A failure leaves the ranks out of step, so new ones go on."""
    errors = {}
    while left := [case for case in cases if case not in errors]:
        folder, error = new_folder("ranks"), None
        try:
            mp.spawn(ranks.main, (size, folder, left), size)
        except (mp.ProcessRaisedException, mp.ProcessExitedException) as failure:
            error = str(failure)
        if not (folder / "started").exists():
            return errors | dict.fromkeys(left, f"the ranks did not start: {error}")
        passed = len(list(folder.glob("passed *")))
        errors |= dict.fromkeys(left[:passed])
        if error or passed < len(left):  # An error on the way out counts against the last case.
            errors[left[min(passed, len(left) - 1)]] = error or "the ranks left early"
    return errors


def skipped(item):
    return any(mark.args[0] for mark in item.iter_markers("skipif"))


@pytest.fixture(scope="session")
def errors(request, tmp_path_factory):
    test = test_a_split_layer_matches_one_process
    items = (item for item in request.session.items if getattr(item, "function", None) is test)
    selected = [item.callspec.params for item in items if not skipped(item)]

    @cache
    def of_size(size):
        cases = [(each["names"], each["case"]) for each in selected if each["size"] == size]
        return run_cases(size, cases, tmp_path_factory.mktemp)

    return of_size


@pytest.mark.parametrize(("size", "names", "case"), CASES)
def test_a_split_layer_matches_one_process(errors, size, names, case):
    if error := errors(size)[names, case]:
        pytest.fail(error, pytrace=False)
