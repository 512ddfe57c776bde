"""Print a serving benchmark's report again from its JSON file. No GPU or server is needed."""

import argparse
from pathlib import Path

from moe.tables.files import read_json
from tuner.errors import TunerError, one_line, printable
from tuner.serve import report
from tuner.serve.results import FORMAT_VERSION
from tuner.serve.transformers import report as transformers_report

_REMEDY = "pass a JSON file that mode=serve wrote"


def document_of(path: Path) -> str:
    record = read_json(path, _REMEDY)
    if (version := record.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise TunerError(
            f"{path} has format_version {version!r}, and this release reads {FORMAT_VERSION}: "
            "upgrade it"
        )
    try:
        return (report if "engine" in record else transformers_report).document(record)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise TunerError(
            f"{path} holds no serving results ({one_line(error)}): {_REMEDY}"
        ) from None


def main() -> None:
    parser = argparse.ArgumentParser("python -m tuner.serve", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="JSON files that mode=serve wrote")
    for path in parser.parse_args().files:
        try:
            print(document_of(path))
        except ValueError as error:
            parser.exit(1, f"{printable(error)}\n")


if __name__ == "__main__":
    main()
