"""The journal. Each trial is appended as it ends, so that a rerun repeats none."""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from moe.tables.files import locked, parse_json
from tuner.output import base_versions
from tuner.targets.base import LAYER, Choice, Target
from tuner.targets.moe import resolve
from tuner.tune.search import Request, Timer, Trial
from tuner.workload.routing import routing_identity

FORMAT_VERSION = 1
_MOST_LINE = 2**20  # bytes
OUT_OF_MEMORY = "out of memory"  # Another process may be the cause, so such a trial runs again.


def conditions(target: Target) -> dict[str, Any]:
    """All that a time depends on. Times taken under other conditions are not resumed."""
    job = target.job
    found = {
        "target": job.target,
        "source": job.source,
        "device": job.gpu.name,
        "shape": asdict(job.shape),
        "activation": job.activation,
        "bias": job.layer.get("expert_bias", False),
        "routing": routing_identity(job.routing, job.shape),
        "seed": job.seed,
        "versions": base_versions() | target.versions(),
    }
    if job.replay:
        found["replay"] = hashlib.sha256(job.replay.read_bytes()).hexdigest()[:12]
    return json.loads(json.dumps(found))


class Journal:
    """A timer that asks `timer` only what the file does not know yet."""

    def __init__(self, path: Path, target: Target, timer: Timer) -> None:
        self.path, self._target, self._timer = path, target, timer
        self._conditions = {"format_version": FORMAT_VERSION, **conditions(target)}
        self._known = self._read() if target.job.resume else {}
        self.trials: list[tuple[Request, Choice, Trial]] = []  # all that this run used
        self.resumed = 0  # how many of those came from the file

    async def __call__(self, request: Request) -> Mapping[Choice, Trial]:
        lines = {choice: self._line(request, choice) for choice in request.choices}
        found = {c: self._known[key] for c in lines if (key := _key(lines[c])) in self._known}
        if request.anchor is None:  # With nothing known to work, a failure may be the machine's.
            found = {choice: trial for choice, trial in found.items() if not trial.error}
        self.resumed += len(found)
        self.trials += [(request, choice, trial) for choice, trial in found.items()]
        missing = [choice for choice in lines if choice not in found]
        if missing:
            fresh = await self._timer(request._replace(choices=missing))
            self._append([lines[choice] | _outcome(trial) for choice, trial in fresh.items()])
            self.trials += [(request, choice, trial) for choice, trial in fresh.items()]
            found |= fresh
        return found

    def _line(self, request: Request, choice: Choice) -> dict[str, Any]:
        tokens, pass_name = request.cell
        runner, resolved = resolve(self._target, request.cell, choice)
        tiles = runner.to_json(resolved)
        if choice == LAYER:
            tiles = {LAYER: tiles, **runner.versions()}
        return {"tokens": tokens, "pass": pass_name, "stage": request.stage, "tiles": tiles}

    def _append(self, lines: list[dict[str, Any]]) -> None:
        text = "".join(json.dumps(line | self._conditions) + "\n" for line in lines)
        with locked(self.path), self.path.open("ab+") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # A killed run left half a line.
                    text = "\n" + text
            file.write(text.encode())

    def _read(self) -> dict[str, Trial]:
        known = {}
        for line in read_journal(self.path):
            same = all(line.get(name) == value for name, value in self._conditions.items())
            if same and OUT_OF_MEMORY not in (line.get("error") or ""):
                given = {name: line[name] for name in Trial._fields if line.get(name) is not None}
                known[_key(line)] = Trial(**given)
        return known


def read_journal(path: Path) -> list[dict[str, Any]]:
    """The file's whole lines. `us` is None for a trial with an `error`."""
    if not path.exists():
        return []
    lines = []
    with path.open("rb") as file:
        while text := file.readline(_MOST_LINE):
            with suppress(ValueError):
                if _is_trial(line := parse_json(text, path, "", allow_repeats=True)):
                    lines.append(line)
    return lines


def _is_trial(line: Any) -> bool:
    if not isinstance(line, dict) or not {"tokens", "pass", "stage", "tiles", "us"} <= set(line):
        return False
    times = (line.get(name) for name in Trial._fields if name != "error")
    numbers = all(time is None or type(time) in (int, float) for time in times)
    return numbers and isinstance(line.get("error") or "", str)


def _key(line: Mapping[str, Any]) -> str:
    return json.dumps([line[name] for name in ("tokens", "pass", "stage", "tiles")], sort_keys=True)


def _outcome(trial: Trial) -> dict[str, Any]:
    if trial.us == math.inf:
        return {"us": None, "error": trial.error}
    return {name: value for name, value in trial._asdict().items() if value is not None}
