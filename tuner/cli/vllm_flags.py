"""The flags of vLLM's benchmark_moe.py, as overrides."""

import argparse
import os
import re
from typing import Any, NoReturn

from tuner.config.names import canonical
from tuner.config.schema import group_files
from tuner.errors import TunerError

_SCRIPT_TP = 2  # benchmark_moe.py's default
VALUE_FLAGS = ("--model", "--save-dir")  # Their values may hold a "=".


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TunerError(f"{message}; correct it, or see --help")


def parse(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags that were given, by name, and the other words."""
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--model")
    parser.add_argument("--tp-size", "-tp", "--tp", "--tensor-parallel-size", type=int)
    parser.add_argument("--dtype", type=str.lower)
    parser.add_argument("--batch-size", nargs="+", type=_counts)
    parser.add_argument("--save-dir")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--model-prefix")
    parser.add_argument("--enable-expert-parallel", "-enable-ep", action="store_true")
    for switch in ("--tune", "--trust-remote-code", "--use-deep-gemm"):
        parser.add_argument(switch, action="store_true")
    flags, others = parser.parse_known_args(words)
    return vars(flags), others


def overrides_for(flags: dict[str, Any], given: dict[str, str]) -> dict[str, str]:
    """The overrides that the flags stand for, beside those `given`."""
    if "use_deep_gemm" in flags:
        raise TunerError("--use-deep-gemm: DeepGEMM reads no tuned file; mode=bench times it")
    if "model_prefix" in flags:
        raise TunerError("--model-prefix: drop it; a nested text config is found without it")
    found, model = {}, flags.get("model")
    if model is not None:
        local = os.path.exists(model) and model not in group_files("model")  # noqa: PTH110
        preset = None if local else canonical("model", model)
        found["model" if preset else "hf_model"] = preset or model
    # With --model this stands for a whole run of the script, so the script's defaults apply.
    ranks = flags.get("tp_size", _SCRIPT_TP if model and not {"tp", "ep"} & {*given} else None)
    if ranks is not None:
        found["ep" if "enable_expert_parallel" in flags else "tp"] = ranks
    elif "enable_expert_parallel" in flags:
        raise TunerError("--enable-expert-parallel needs the number of GPUs: add --tp-size")
    if "dtype" in flags:
        source = (found | given).get("hf_model")
        fp8 = flags["dtype"] == "fp8_w8a8" and source and "dtype" not in given
        found["dtype"] = _fp8_format(str(source)) if fp8 else _format(flags["dtype"])
    if "batch_size" in flags:
        found["batch_sizes"] = "[" + ",".join(flags["batch_size"]) + "]"
    for flag, key in (("save_dir", "out"), ("seed", "seed")):
        if flag in flags:
            found[key] = flags[flag]
    found["target"] = "vllm"
    if model and "tune" not in flags:
        found["mode"] = "bench"
    return {key: str(value) for key, value in found.items()}


def _counts(text: str) -> str:
    if not re.fullmatch(r"[0-9]+(, ?[0-9]+)*,?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number")
    return text.replace(" ", "").rstrip(",")


def _format(name: str) -> str:
    if format := "bf16" if name == "auto" else canonical("dtype", name):
        return format
    raise TunerError(f"--dtype {name!r}: use auto, fp8_w8a8, int8_w8a16 or int4_w4a16")


def _fp8_format(source: str) -> str:
    """The script has one name for three formats. The checkpoint's config tells them apart."""
    from moe.hf.checkpoint.schemes import fp8_format
    from moe.hf.source import load_config

    try:
        return fp8_format(load_config(source))
    except (ValueError, ImportError, OSError) as error:
        raise TunerError(f"--model {source}: {error}") from None
