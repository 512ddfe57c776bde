"""Command lines from elsewhere: the flags of vLLM's benchmark_moe.py, or a server's log line."""

import re
import shlex
from importlib.util import find_spec

from tuner.cli import vllm_flags
from tuner.config.typed import OVERRIDE, for_hydra, kinds, literal, unquoted
from tuner.errors import TunerError, printable

SWEEP_FLAGS = ("--multirun", "-m")
_FILE_NAME = re.compile(r"E=\d+,N=\d+,device_name=")
# For each launcher preset: the package's extra, and the plug-in that it installs.
_LAUNCHERS = {"gpus": ("joblib", "joblib"), "slurm": ("slurm", "submitit")}


def translate(argv: list[str]) -> list[str]:
    """The arguments as overrides, which are printed if any was translated. Those given win."""
    given, rest = _split(argv)
    _check_launcher(given.get("hydra/launcher", ""))
    flags, others = vllm_flags.parse(rest)
    pasted = _FILE_NAME.search(" ".join(others))
    if not flags and not pasted:
        return argv
    found = vllm_flags.overrides_for(flags, given) if flags else {}
    if pasted:
        from tuner.cli.server_warning import overrides_for  # It imports torch.

        found = overrides_for(" ".join(others), found | given) | found
        others = [word for word in others if re.fullmatch(r"--?[a-z-]+", word)]
    words = [literal(key, value) for key, value in found.items() if key not in given]
    taken = set(rest)
    words += [word for word in argv if word not in taken] + others
    print("Running as: python -m tuner", printable(shlex.join(words)), flush=True)
    return words


def is_multirun(argv: list[str]) -> bool:
    return any(word in (*SWEEP_FLAGS, "hydra.mode=MULTIRUN") for word in argv)


def _split(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    """The overrides by key, and the other words."""
    given, rest, sweeping = {}, [], is_multirun(argv)
    for before, word in zip(["", *argv], argv, strict=False):
        if before not in vllm_flags.VALUE_FLAGS and _is_override(word):
            key, _, value = for_hydra([word], sweeping)[0].lstrip("+~").partition("=")
            given[key] = unquoted(value)
        else:
            rest.append(word)
    return given, rest


def _is_override(word: str) -> bool:
    """A log line has words such as `E=8,N=8` and `pid=7)`, which are none."""
    if not (override := OVERRIDE.fullmatch(word)):
        return False
    logged = override[2][0].isupper() or override[2] == "pid"
    return override[2].lower() in kinds() or not logged


def _check_launcher(name: str) -> None:
    if name in _LAUNCHERS:
        extra, plugin = _LAUNCHERS[name]
        if not find_spec("hydra_plugins") or not find_spec(
            f"hydra_plugins.hydra_{plugin}_launcher"
        ):
            hint = f"pip install hydra-{plugin}-launcher"
            raise TunerError(f"hydra/launcher={name} needs the {extra} extra: {hint}")
