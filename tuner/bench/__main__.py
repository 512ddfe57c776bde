"""Make a benchmark's tables and plot again from its JSON file. No GPU is needed."""

import argparse
from pathlib import Path

from tuner.bench.report import write_report
from tuner.bench.results import Results
from tuner.errors import TunerError


def main() -> None:
    parser = argparse.ArgumentParser("python -m tuner.bench", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="JSON files that mode=bench wrote")
    for path in parser.parse_args().files:
        try:
            print(write_report(Results.read(path), path))
        except (TunerError, OSError) as error:
            parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
