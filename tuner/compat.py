"""Command lines from elsewhere: the flags of vLLM's benchmark_moe.py, or a server's log line."""

import argparse
import re
import shlex
from importlib.util import find_spec
from typing import Any, NoReturn

from tuner.errors import TunerError

_OVERRIDE = re.compile(r"[+~]*([a-z_][\w./@]*)=(.*)", re.DOTALL)
_FILE_NAME = re.compile(r"E=\d+,N=\d+,device_name=")
_DTYPES = {"auto": "bf16", "fp8_w8a8": "fp8", "int8_w8a16": "int8", "int4_w4a16": "int4"}
_SCRIPT_TP = 2  # benchmark_moe.py's default
_VALUE_FLAGS = ("--model", "--save-dir")  # Their values may hold a "=".
# For each launcher preset: the package's extra, and the plug-in that it installs.
_LAUNCHERS = {"gpus": ("joblib", "joblib"), "slurm": ("slurm", "submitit")}


def translate(argv: list[str]) -> list[str]:
    """The arguments as overrides, which are printed if any was translated. Those given win."""
    given, rest = _split(argv)
    _check_launcher(given.get("hydra/launcher", ""))
    flags, others = _parser().parse_known_args(rest)
    pasted = _FILE_NAME.search(" ".join(others))
    if not vars(flags) and not pasted:
        return argv
    found = _from_flags(vars(flags), given) if vars(flags) else {}
    if pasted:
        from tuner.compat_names import overrides_for

        found = overrides_for(" ".join(others), found | given) | found
        others = [word for word in others if re.fullmatch(r"--?[a-z-]+", word)]
    words = [f"{key}={_quoted(value)}" for key, value in found.items() if key not in given]
    words += [word for word in argv if word not in rest] + others
    print("Running as: python -m tuner", shlex.join(words), flush=True)
    return words


def _split(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    """The overrides by key, and the other words."""
    given, rest = {}, []
    for before, word in zip(["", *argv], argv, strict=False):
        if before not in _VALUE_FLAGS and (override := _OVERRIDE.fullmatch(word)):
            given[override[1]] = override[2].strip("'\"")
        else:
            rest.append(word)
    return given, rest


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TunerError(message)


def _parser() -> _Parser:
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--model")
    parser.add_argument("--tp-size", "-tp", "--tp", "--tensor-parallel-size", type=int)
    parser.add_argument("--dtype", choices=_DTYPES)
    parser.add_argument("--batch-size", nargs="+", type=int)
    parser.add_argument("--save-dir")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--model-prefix")
    parser.add_argument("--enable-expert-parallel", "-enable-ep", action="store_true")
    for switch in ("--tune", "--trust-remote-code", "--use-deep-gemm"):
        parser.add_argument(switch, action="store_true")
    return parser


def _from_flags(flags: dict[str, Any], given: dict[str, str]) -> dict[str, str]:
    if "use_deep_gemm" in flags:
        raise TunerError("--use-deep-gemm: DeepGEMM reads no tuned file; mode=bench times it")
    if "model_prefix" in flags:
        raise TunerError("--model-prefix: drop it; a nested text config is found without it")
    found, model = {}, flags.get("model")
    if model is not None:
        from tuner.compat_names import group_files

        found["model" if model in group_files("model") else "hf_model"] = model
    # With --model this stands for a whole run of the script, so the script's defaults apply.
    ranks = flags.get("tp_size", _SCRIPT_TP if model and not {"tp", "ep"} & {*given} else None)
    if ranks is not None:
        found["ep" if "enable_expert_parallel" in flags else "tp"] = ranks
    elif "enable_expert_parallel" in flags:
        raise TunerError("--enable-expert-parallel needs the number of GPUs: add --tp-size")
    if "dtype" in flags:
        source = (found | given).get("hf_model")
        fp8 = flags["dtype"] == "fp8_w8a8" and source and "dtype" not in given
        found["dtype"] = _fp8_format(str(source)) if fp8 else _DTYPES[flags["dtype"]]
    if "batch_size" in flags:
        found["batch_sizes"] = "[" + ",".join(map(str, flags["batch_size"])) + "]"
    for flag, key in (("save_dir", "out"), ("seed", "seed")):
        if flag in flags:
            found[key] = flags[flag]
    found["target"] = "vllm"
    if model and "tune" not in flags:
        found["mode"] = "bench"
    return {key: str(value) for key, value in found.items()}


def _fp8_format(source: str) -> str:
    """The script has one name for three formats. The checkpoint's config tells them apart."""
    from moe.hf.source import load_config

    try:
        config = load_config(source)
    except (ValueError, ImportError, OSError) as error:
        raise TunerError(f"--model {source}: {error}") from None
    scheme = config.get("quantization_config") or {}
    groups = (scheme.get("config_groups") or {}).values()
    strategies = {(group.get("weights") or {}).get("strategy") for group in groups}
    if scheme.get("weight_block_size") or "block" in strategies:
        return "fp8"
    return "fp8_channel" if "channel" in strategies else "fp8_tensor"


def _check_launcher(name: str) -> None:
    if name in _LAUNCHERS:
        extra, plugin = _LAUNCHERS[name]
        if not find_spec("hydra_plugins") or not find_spec(
            f"hydra_plugins.hydra_{plugin}_launcher"
        ):
            hint = f"pip install hydra-{plugin}-launcher"
            raise TunerError(f"hydra/launcher={name} needs the {extra} extra: {hint}")


def _quoted(value: str) -> str:
    """A value as Hydra's grammar takes it."""
    if re.fullmatch(r"[\w./-]+|\[[\d,]+\]", value, re.ASCII):
        return value
    return "'" + value.replace("'", "\\'") + "'"
