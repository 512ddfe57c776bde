"""Our kernels' outputs on this GPU, against fp32 maths on the same weights."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from tuner.bench.contenders.base import BenchProblem
from tuner.bench.contenders.ours import call_experts, dry_run_forward
from tuner.bench.grids import Case
from tuner.check.deployment import ServingPlan
from tuner.errors import TunerError, one_line
from tuner.workers.compile_pool import DryRun
from tuner.workers.forked_pool import compiling
from tuner.workload.batches import Batch


class Accuracy(NamedTuple):
    """One back end's result."""

    errors: dict[int, float]  # relative, by token count
    tolerance: float
    raised: str | None = None  # what ended the check early

    @property
    def fault(self) -> str | None:
        for tokens, error in self.errors.items():
            if not error < self.tolerance:
                return f"its relative error at T={tokens} is {error:.3g}, over {self.tolerance:.3g}"
        return self.raised


def check_numbers(deployment: ServingPlan, counts: Sequence[int]) -> dict[str, Accuracy]:
    """After a kernel has raised, the GPU may be unusable, so no further back end is tried."""
    job, found = deployment.job, {}
    dry_runs: dict[Hashable, DryRun] = {}
    for name, served in deployment.backends.items():
        case, workload = Case(name, served, ()), served.workload("meta", deployment.zero_points)
        for tokens in counts:
            problem = BenchProblem(case, workload.batch(tokens))
            dry_runs[name, tokens] = partial(dry_run_forward, problem)
    with job.selected(), compiling(dry_runs, job.gpu, job.workers, job.timeout_s) as wait:
        for name, served in deployment.backends.items():
            errors, tolerance, raised = {}, 0.0, None
            try:
                workload = served.workload(zero_points=deployment.zero_points)
                for tokens in counts:
                    wait((name, tokens))
                    batch = workload.batch(tokens)
                    errors[tokens], tolerance = (
                        batch.error(partial(run_ours, batch)),
                        batch.tolerance,
                    )
                del workload, batch
                torch.cuda.empty_cache()
            except torch.OutOfMemoryError:
                raise TunerError(
                    "one layer does not fit in the GPU's free memory: free it, or raise tp or ep"
                ) from None
            except Exception as error:
                raised = f"it raised {one_line(error)}"
            found[name] = Accuracy(errors, tolerance, raised)
            if raised:
                break
    return found


def run_ours(batch: Batch, index: int) -> torch.Tensor:
    return call_experts(batch.calls[index])
