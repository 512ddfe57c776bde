"""Stand-ins for the GPU. Worker processes import them by name."""

import os
import time
from dataclasses import replace
from pathlib import Path

import torch

from moe import reference
from moe.tables.files import write_atomically
from moe.tiles.gpu import INTERPRETER
from tuner.config.job import Job, split_shape
from tuner.targets.base import Target, UnavailableError
from tuner.targets.moe import MoeTarget
from tuner.timing import Ceilings

LAYER = {"hidden_size": 64, "intermediate_size": 32, "num_experts": 4, "top_k": 2}


def make_job(out, format="bf16", layer=LAYER, **changes):
    job = Job("tiny", layer, split_shape(layer, format), INTERPRETER, device="cpu", out=out)
    return replace(job, **{"batch_sizes": (9,), "workers": 1} | changes)


class ScriptedClock:
    """A lap takes what its run says that it takes."""

    def record(self, run, calls):
        return getattr(run, "lap", lambda: 100.0)

    def ceilings(self):
        return Ceilings(1.0, 100.0, 200.0)


class Scripted(Target):
    """Its choices are names. A number takes that many microseconds; the others misbehave."""

    def __init__(self, job, choices=("100", "90", "80")):
        super().__init__(job)
        self.choices = choices

    def default(self, cell):
        return self.choices[0]

    def propose(self, cell, times):
        return self.choices

    def ranked(self, cell):
        return self.choices

    def compile(self, batch, cell, choice):
        if choice == "kills the compiler":
            os.abort()
        if choice == "does not compile":
            raise RuntimeError("PassManager::run failed")
        if choice == "compiles for ever" and cell.tokens > 1:
            time.sleep(600)

    def bind(self, batch, cell, choice):
        with Path(self.job.out, "runs").open("a") as log:
            weights = batch.calls[0].down.data_ptr()
            print(cell.tokens, choice, os.getpid(), weights, sep=",", file=log)

        def run(index):
            if choice == "raises":
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            if choice == "out of memory":
                raise torch.OutOfMemoryError("CUDA out of memory")
            if choice == "dies":
                os._exit(7)
            if choice == "hangs":
                time.sleep(600)
            out = reference.forward(*batch.calls[index][:3])
            return out * 0 if choice == "wrong" else out

        def lap():
            if choice == "dies late":
                os._exit(8)
            return float(choice) if choice.isdecimal() else 1.0

        run.lap = lap
        return run

    def to_json(self, choice):
        return choice

    def path(self):
        return self.job.folder / "E=4,scripted.json"

    def write(self, results):
        write_atomically(self.path(), str({r.cell.tokens: r.choice for r in results}))

    def closing_lines(self):
        return []


class Suspicious(Scripted):
    def suspect(self, choice):
        return None if choice.isdecimal() else choice


class WithRivals(Scripted):
    def rivals(self):
        return "40", "wrong", "absent"

    def bind(self, batch, cell, choice):
        if choice == "absent":
            raise UnavailableError("not installed")
        return super().bind(batch, cell, choice)


def runs(out):
    """(tokens, choice, process, address of the weights) for each run of a Scripted target."""
    return [tuple(line.split(",")) for line in Path(out, "runs").read_text().splitlines()]


class Interpreted(MoeTarget):
    """The real kernels and checks, with times by which every other tile beats the default's."""

    def bind(self, batch, cell, choice):
        run, default = super().bind(batch, cell, choice), self.default(cell)

        def timed(index):
            return run(index)

        timed.lap = lambda: 100.0 - 10 * sum(choice[name] != default[name] for name in choice)
        return timed
