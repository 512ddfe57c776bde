"""Forwards to `python -m tuner.calibrate servers`, on the trials in this folder."""

from pathlib import Path

from tuner.calibrate.__main__ import main

if __name__ == "__main__":
    main(["servers", str(Path(__file__).with_name("vllm_trials.csv"))])
