"""Names as people type them: in any case, with any punctuation, or by a usual alias."""

import re
from collections.abc import Iterator

from tuner.config.schema import group_files

MODES = ("tune", "plan", "check", "bench", "serve")
GROUPS = ("model", "hw", "dtype")

# For each override, our names with their aliases.
_ALIASES = {
    "model": {"hunyuan3": "hunyuan_image3", "nemotron_nano": "nemotron3_nano"},
    "hw": {
        "rtx4090": "4090",
        "rtx_pro_6000": "pro6000 rtx6000_pro rtx_pro_6000_blackwell",
        "gb10": "dgx_spark spark",
        "b300": "blackwell_ultra",
    },
    "dtype": {
        "bf16": "bfloat16",
        "fp16": "float16 f16 half",
        "fp32": "float32 f32 float",
        "fp8": "fp8_w8a8 float8 e4m3 fp8_e4m3 fp8_e4m3fn float8_e4m3 float8_e4m3fn fp8_block",
        "fp8_channel": "fp8_per_channel",
        "fp8_tensor": "fp8_per_tensor",
        "int8": "int8_w8a16 w8a16",
        "int4": "int4_w4a16 w4a16 awq gptq",
        "nvfp4": "modelopt_fp4",
    },
    "target": {"moe": "moe_triton MoELayer", "vllm": "", "sglang": "sgl"},
    "mode": dict.fromkeys(MODES, "") | {"bench": "benchmark"},
    "passes": {"forward": "fwd", "backward": "bwd"},
    "model.activation": {"swiglu": "silu swish", "geglu": "gelu", "geglu_tanh": "gelu_tanh"},
    "model.router_dtype": {"bfloat16": "bf16", "float16": "fp16 half", "float32": "fp32 float"},
}
# These parts of a name do not change its meaning.
_FILLERS = {
    "model": r"a\d+b(?!.*\d)|\d+e|instruct|thinking|v01$|2507$",
    "hw": r"^(nvidia|amd)|geforce|instinct|sxm[456]?|80gb|hbm3e?",
    "dtype": r"^torch",
    "model.router_dtype": r"^torch",
}


def canonical(key: str, text: str) -> str | None:
    """Our name for what was typed as the override `key`; None if there is none."""
    spellings = {_bare(spelling): name for name, spelling in _spellings(key)}
    filler = _FILLERS.get(key, "$^")
    shortened = {re.sub(filler, "", spelling): name for spelling, name in spellings.items()}
    return spellings.get(_bare(text)) or shortened.get(re.sub(filler, "", _bare(text)))


def _spellings(key: str) -> Iterator[tuple[str, str]]:
    """Pairs of our name and one way to write it. If two clash, the later pair wins."""
    presets = group_files(key) if key in GROUPS else {}
    for name, path in presets.items():
        # A model's file opens with its published name, and a GPU's holds its device name.
        pattern = {"model": r"\A# *(\S+)\s*$", "hw": r"^name: *(.+ .+)"}.get(key, "(?!)")
        if title := re.search(pattern, path.read_text("utf-8-sig", "replace"), re.MULTILINE):
            yield name, title[1]
    for name, aliases in _ALIASES.get(key, {}).items():
        yield from ((name, spelling) for spelling in (*aliases.split(), name))
    yield from ((name, name) for name in presets)


def _bare(text: str) -> str:
    return re.sub(r"[\s._-]+", "", text.lower())
