"""The overrides that the tuner takes. Hydra checks names and types against these classes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from tuner.bench.options import BenchOptions
from tuner.serve.options import ServeOptions
from tuner.targets.options import ServerOptions

_HERE = Path(__file__).resolve().parent
# Installed, conf/ lies inside the package; in a checkout, beside it.
CONF = _HERE / "conf" if (_HERE / "conf").is_dir() else _HERE.parent / "conf"


@dataclass
class ModelConfig:
    """MoELayer's arguments. None leaves one to the checkpoint, or to MoELayer's default."""

    hidden_size: int | None = None
    intermediate_size: int | None = None
    num_experts: int | None = None
    top_k: int | None = None
    activation: str | None = None
    scoring: str | None = None
    renormalize: bool | None = None
    routed_scaling_factor: float | None = None
    num_groups: int | None = None
    top_groups: int | None = None
    selection_bias: bool | None = None
    router_bias: bool | None = None
    router_dtype: str | None = None
    router_jitter: float | None = None
    expert_bias: bool | None = None
    weight_on_input: bool | None = None
    shared_intermediate_size: int | None = None
    shared_gate: bool | None = None


@dataclass
class HardwareConfig:
    """The fields of `moe.tiles.gpu.Gpu`. Those of the GPU present fill in any that are None."""

    name: str | None = None
    arch: str | None = None
    multiprocessors: int | None = None
    shared_memory: int | None = None
    cache_bytes: int | None = None
    tb_per_s: float | None = None
    tflops: float | None = None


@dataclass
class FormatConfig:
    format: str = "bf16"
    # [rows, depth] under one scale, for weights that were not quantised in the format's usual way.
    up_block: list[int] | None = None
    down_block: list[int] | None = None


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    hf_model: str | None = None
    hw: HardwareConfig = field(default_factory=HardwareConfig)
    dtype: FormatConfig = field(default_factory=FormatConfig)
    tp: int = 1
    ep: int = 1
    local_experts: int | None = None  # in place of `ep`, if the ranks' shares are uneven
    batch_sizes: Any = None
    passes: Any = "forward"
    target: str = "moe"
    mode: str = "tune"
    routing: str = "uniform"
    max_trials: int | None = None
    budget_s: float | None = None
    timeout_s: float = 30.0
    workers: int | None = None
    resume: bool = True
    replay: str | None = None
    out: str = "outputs"
    seed: int = 0
    bench: BenchOptions = field(default_factory=BenchOptions)
    serve: ServeOptions = field(default_factory=ServeOptions)
    server: ServerOptions = field(default_factory=ServerOptions)


ConfigStore.instance().store(name="schema", node=Config)
