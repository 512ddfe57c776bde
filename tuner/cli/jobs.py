"""Run several jobs side by side on one GPU, which is faster than one after another.

python -m tuner.cli.jobs "model=glm45 tp=8" "model=qwen3_30b dtype=fp8" --all max_trials=8

Each argument holds one job's overrides. Tuning jobs compile and check their candidates at the same
time, and have the GPU alone for timing. They end roughly in the order given. With mode=serve, the
jobs' servers start together and take turns.
"""

import argparse
import shlex
import sys
from collections.abc import Sequence

from tuner import serve
from tuner.errors import TunerError
from tuner.tune import PRELOAD
from tuner.workers.processes import start_server


def parser_for(module: str, description: str | None) -> argparse.ArgumentParser:
    """For a command whose arguments are jobs."""
    parser = argparse.ArgumentParser(
        f"python -m {module}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("jobs", nargs="+", help="one job's overrides, in quotes")
    return parser


def overrides_of(*texts: str) -> list[str]:
    try:
        return [word for text in texts for word in shlex.split(text)]
    except ValueError as error:
        raise TunerError(f"{' '.join(texts)}: {error}; quote it as for a shell") from None


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_for("tuner.cli.jobs", __doc__)
    parser.add_argument("--all", default="", help="overrides for every job")
    parser.add_argument("--at-once", type=int, default=4, choices=range(1, 9), help="default: 4")
    arguments = parser.parse_args(argv)
    start_server(PRELOAD)  # It imports torch while this process does.
    from tuner.config.compose import compose_job
    from tuner.targets import get_target
    from tuner.tune.runner import tune_together

    try:
        jobs = [compose_job(overrides_of(arguments.all, job)) for job in arguments.jobs]
        modes = {job.mode for job in jobs}
        if modes == {"serve"}:
            summaries = serve.run_together(jobs)
        elif others := modes - {"tune"}:
            raise TunerError(f"mode={min(others)} does not tune: run it with python -m tuner")
        else:
            summaries = tune_together([get_target(job) for job in jobs], arguments.at_once)
    except (TunerError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted: the same command goes on from here.\n")
    print("\nSummary:", *map("  {}\n    {}".format, arguments.jobs, summaries), sep="\n")
    return int(any(isinstance(summary, TunerError) for summary in summaries))


if __name__ == "__main__":
    sys.exit(main())
