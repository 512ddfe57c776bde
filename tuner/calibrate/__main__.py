"""python -m tuner.calibrate sweep TRIALS.jsonl, on a GPU; then fit TRIALS.jsonl, anywhere."""

import argparse
import json
import logging
from pathlib import Path

import torch

from moe.tables.table import write_atomically
from moe.tiles.cost import CALIBRATION
from tuner.calibrate.fit import fit, read_races, regret
from tuner.calibrate.sweep import calibration_cases, sweep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["sweep", "fit"])
    parser.add_argument("trials", type=Path)
    parser.add_argument("--out", type=Path, default=CALIBRATION, help="where `fit` writes")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    if args.step == "sweep":
        if not torch.cuda.is_available():
            parser.error("no GPU is present: run the sweep on the GPU to calibrate for")
        sweep(calibration_cases(), args.trials)
        return
    if not args.trials.is_file() or not (races := read_races([args.trials])):
        parser.error(f"{args.trials} holds no trials: run the sweep first")
    constants = fit(races)
    # A GPU without some kind of kernel leaves that kind's constants as they are.
    kinds = json.loads(CALIBRATION.read_text())["kinds"]
    kinds |= {kind: values._asdict() for kind, values in constants.items()}
    write_atomically(args.out, json.dumps({"kinds": kinds}, indent=2) + "\n")
    print(f"wrote {args.out}; its picks take {regret(races, constants):.3f}x the best tiles' time")


if __name__ == "__main__":
    main()
