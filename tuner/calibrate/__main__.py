"""`sweep TRIALS.jsonl` on a GPU, then `fit TRIALS.jsonl` anywhere, refits our cost model.

`servers TRIALS.csv` fits the model of the servers' kernel to recorded trials, and prints it.
"""

import argparse
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from moe.tables.files import write_atomically
from moe.tiles.cost import CALIBRATION
from tuner.calibrate import server_fit
from tuner.calibrate.fit import fit, read_samples, regret
from tuner.calibrate.sweep import calibration_cases, sweep
from tuner.errors import TunerError


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m tuner.calibrate", description=__doc__)
    parser.add_argument("step", choices=["sweep", "fit", "servers"])
    parser.add_argument("trials", type=Path)
    parser.add_argument("--out", type=Path, default=CALIBRATION, help="where `fit` writes")
    args = parser.parse_args(argv)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    if args.step == "servers":
        try:
            for line in server_fit.report(args.trials):
                print(line, flush=True)
        except TunerError as error:
            parser.error(str(error))
        return
    if args.step == "sweep":
        if not torch.cuda.is_available():
            parser.error("no GPU is present: run the sweep on the GPU to calibrate for")
        sweep(calibration_cases(), args.trials)
        return
    if not args.trials.is_file() or not (groups := read_samples([args.trials])):
        parser.error(f"{args.trials} holds no trials: run the sweep first")
    constants = fit(groups)
    # A GPU without some kind of kernel leaves that kind's constants as they are.
    kinds = json.loads(CALIBRATION.read_text())["kinds"]
    kinds |= {kind: values._asdict() for kind, values in constants.items()}
    write_atomically(args.out, json.dumps({"kinds": kinds}, indent=2) + "\n")
    print(f"wrote {args.out}; its picks take {regret(groups, constants):.3f}x the best tiles' time")


if __name__ == "__main__":
    main()
