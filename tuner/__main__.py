"""`python -m tuner`. torch is imported late, so that a typo is answered at once."""

import difflib
import os
import re
import sys

import hydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from tuner.cli.app import run_job
from tuner.cli.arguments import SWEEP_FLAGS, is_multirun, translate
from tuner.cli.sweep import SweepSummary
from tuner.config.presets import YAML_ERRORS, yaml_fault
from tuner.config.schema import CONF
from tuner.config.typed import for_hydra, kinds
from tuner.errors import TunerError, printable

_INTERRUPTED = 130


def main() -> int:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, where it would print at length.
    SweepSummary.failures = 0
    if "--version" in sys.argv[1:]:
        return _show_versions()
    try:
        arguments = translate(sys.argv[1:])
        # Hydra wants its overrides side by side.
        rest = [word for word in arguments if word not in SWEEP_FLAGS]
        flags = ["--multirun"] * (len(rest) < len(arguments))
        sys.argv[1:] = flags + for_hydra(rest, is_multirun(arguments))
        hydra.main(str(CONF), "config", version_base="1.3")(run_job)()
    except TunerError as error:
        return _fail(str(error))
    except (HydraException, OmegaConfBaseException) as error:
        return _fail(explain(error))
    except YAML_ERRORS as error:
        return _fail(yaml_fault(error))
    except OSError as error:
        return _fail(f"{error}: out= must name a folder that can be written")
    except KeyboardInterrupt:
        return _INTERRUPTED
    return int(SweepSummary.failures > 0)


def explain(error: Exception) -> str:
    """One of Hydra's messages as one line, with the remedy."""
    first = str(error).strip().partition("\n")[0]
    if isinstance(error, MissingConfigException):
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if options := re.findall(r"^\t([\w-]+)$", str(error), re.MULTILINE):
            return f"{group}={name} is unknown: use one of {', '.join(options)}"
    if isinstance(error, OverrideParseException):
        return f"cannot read {error.override!r}: write name=value, and a list as 'name=[1,2]'"
    if unknown := re.match(r"Could not override '([^']*)'", first):
        close = difflib.get_close_matches(unknown[1], list(kinds()), n=2)
        remedy = (
            f"did you mean {'= or '.join(close)}=?" if close else "--cfg job lists those that exist"
        )
        return f"{unknown[1]}= is no override: {remedy}"
    if first.startswith("Ambiguous value"):
        return f"{first}: add --multirun for one job each, or write a list as 'name=[1,2]'"
    cause = str(error.__cause__ or "").strip().partition("\n")[0]
    return f"{first}: {cause}" if cause and cause not in first else first


def _show_versions() -> int:
    import moe
    from tuner.output import base_versions, format_versions

    print(f"moe {moe.__version__}, with {format_versions(base_versions())}")
    return 0


def _fail(message: str) -> int:
    print(f"error: {printable(message)}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
