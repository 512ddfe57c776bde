"""The overrides that the tuner takes. Hydra checks names and types against these classes.

Nothing here imports torch, so that a typo is answered at once.
"""

# ruff: noqa: RUF009 (the calls return dataclass fields)

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from tuner.config.bench import BenchOptions
from tuner.config.fields import counts_field, name_field, names_field, path_field
from tuner.config.serve import ServeOptions

_PACKAGE = Path(__file__).resolve().parents[1]
# Installed, conf/ lies inside the package; in a checkout, beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@dataclass
class ModelConfig:
    """MoELayer's arguments that describe a model.

    None leaves one to the checkpoint, or to MoELayer's default.
    """

    hidden_size: int | None = None
    intermediate_size: int | None = None
    num_experts: int | None = None
    top_k: int | None = None
    activation: str | None = name_field()
    scoring: str | None = name_field()
    renormalize: bool | None = None
    routed_scaling_factor: float | None = None
    num_groups: int | None = None
    top_groups: int | None = None
    selection_bias: bool | None = None
    router_bias: bool | None = None
    router_dtype: str | None = name_field()
    router_jitter: float | None = None
    expert_bias: bool | None = None
    weight_on_input: bool | None = None
    shared_intermediate_size: int | None = None
    shared_gate: bool | None = None
    shared_activation: str | None = name_field()
    shared_bias: bool | None = None
    shared_scaling_factor: float | None = None
    router_softcap: float | None = None
    latent_size: int | None = None
    latent_bias: bool | None = None
    latent_norm_eps: float | None = None
    ships_in: str | None = name_field()  # the published checkpoint's format


@dataclass
class HardwareConfig:
    """The fields of `moe.tiles.gpu.Gpu`, for a GPU that is not in this machine.

    If `name` is None or that of a GPU present, the device is asked and the others are ignored.
    """

    name: str | None = path_field()
    arch: str | None = name_field()
    multiprocessors: int | None = None
    shared_memory: int | None = None
    cache_bytes: int | None = None
    tb_per_s: float | None = None
    tflops: float | None = None


@dataclass
class FormatConfig:
    format: str | None = name_field()  # None takes the checkpoint's, or else bf16
    # The [rows, K] under one scale, for weights that differ from the format's usual block.
    up_block: list[int] | None = counts_field()
    down_block: list[int] | None = counts_field()


@dataclass
class ServerOptions:
    """The `server.*` overrides."""

    # A file of either server, or a folder of them, whose tiles are tried first. Unset, it is the
    # folder that the server's environment variable names.
    start: str | None = path_field()
    # Whether SGLang runs the shared expert as one more routed expert. Unset, its own rule decides.
    fused_shared_expert: bool | None = None
    # The Triton release that SGLang will run on, which names its folder. Unset, the installed one.
    triton_version: str | None = path_field()
    # Whether a measuring job for vLLM ends by timing its default back end and this library's.
    compare: bool = True


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    hf_model: str | None = path_field()
    hw: HardwareConfig = field(default_factory=HardwareConfig)
    dtype: FormatConfig = field(default_factory=FormatConfig)
    tp: int = 1
    ep: int = 1
    local_experts: int | None = None  # in place of `ep`, if the ranks' shares are uneven
    batch_sizes: Any = counts_field()
    passes: Any = names_field("forward")
    target: str = name_field("moe")
    mode: str = name_field("tune")
    routing: str = path_field("uniform")
    max_trials: int | None = None
    hints: bool = True
    budget_s: float | None = None
    timeout_s: float = 30.0
    workers: int | None = None
    resume: bool = True
    replay: str | None = path_field()
    out: str = path_field("outputs")
    seed: int = 0
    bench: BenchOptions = field(default_factory=BenchOptions)
    serve: ServeOptions = field(default_factory=ServeOptions)
    server: ServerOptions = field(default_factory=ServerOptions)


def group_files(group: str) -> dict[str, Path]:
    """The choices of a config group, such as "model", by name."""
    return {path.stem: path for path in sorted((CONF / group).glob("*.yaml"))}


def _log_folder(out: str) -> str:
    """Where Hydra records its runs. It would take `${` in that name for an interpolation."""
    folder = str(Path(os.path.expanduser(out), "logs"))  # noqa: PTH111 (it never raises)
    return f"{tempfile.gettempdir()}/moe-tuner-logs-{os.getuid()}" if "${" in folder else folder


OmegaConf.register_new_resolver("log_folder", _log_folder, replace=True)
ConfigStore.instance().store(name="schema", node=Config)
