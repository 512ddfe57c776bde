"""The overrides of `mode=serve`. Nothing here imports torch."""

# ruff: noqa: RUF009 (the calls return dataclass fields)

import re
import shlex
from dataclasses import dataclass
from typing import Any

from tuner.config.fields import as_list, counts_field, name_field, names_field, path_field
from tuner.errors import TunerError

ENGINES = ("transformers", "vllm", "sglang")
CONTENDERS = ("default", "untuned", "tuned")
COMPILE_MODES = ("graphs", "inductor", "none")
_RANGES = {  # as docs/limits.md states them
    "concurrency": (1, 2**16),
    "layers": (1, 2**16),
    "input_len": (2, 2**24),
    "output_len": (2, 2**24),
    "rounds": (1, 1024),
    "waves": (1, 1024),
}
_FOR_SERVERS = ("backends", "waves", "side_by_side", "start_timeout_s")
_OWN_OPTIONS = {
    "transformers": ("contenders", "compile"),
    "vllm": (*_FOR_SERVERS, "vllm_args"),
    "sglang": (*_FOR_SERVERS, "sglang_args"),
}


@dataclass
class ServeOptions:
    """The `serve.*` overrides."""

    engine: str = name_field("transformers")
    weights: str | None = path_field()  # a checkpoint's folder or hub id
    layers: int | None = None  # keep only the first so many
    input_len: int = 256
    output_len: int = 32
    concurrency: Any = counts_field([1, 16, 64])  # a list, or one number
    rounds: int = 3  # timed batches for each contender and concurrency
    compile: str | None = name_field()  # how decoding steps run: graphs on a GPU, none on the CPU
    contenders: list[str] = names_field(list(CONTENDERS))
    device: str | None = name_field()  # "cpu" tries the benchmark out without a GPU
    # The rest are for the servers.
    backends: Any = names_field()  # None takes the server's default, and ours that suit the dtype
    waves: int = 2  # A timed run sends this many requests for each that may be in flight.
    vllm_args: str | None = path_field()  # more words for every `vllm serve`
    sglang_args: str | None = path_field()  # the same for SGLang
    side_by_side: bool | None = None  # None starts as many servers together as fit
    start_timeout_s: float = 1200.0

    @property
    def concurrencies(self) -> list[int]:
        return as_list(self.concurrency)

    @property
    def backend_names(self) -> list[str] | None:
        return None if self.backends is None else as_list(self.backends)

    @property
    def server_words(self) -> list[str]:
        """The user's own arguments for every server."""
        given = self.sglang_args if self.engine == "sglang" else self.vllm_args
        try:
            return shlex.split(given or "")
        except ValueError as error:
            raise TunerError(
                f"serve.{self.engine}_args={given}: {error}; quote it as for a shell"
            ) from None

    def check(self) -> None:
        self._check_engine()
        if not self.concurrencies or any(type(n) is not int or n < 1 for n in self.concurrencies):
            raise TunerError(
                f"serve.concurrency={self.concurrency}: give counts of 1 or more, as in [1,16,64]"
            )
        for name, (least, most) in _RANGES.items():
            for value in as_list(getattr(self, name)):
                if value is not None and value < least:
                    raise TunerError(f"serve.{name}={value}: use {least} or more")
                if value is not None and value > most:
                    raise TunerError(f"serve.{name}={value} is above the limit of {most}: use less")
        if self.compile not in (None, *COMPILE_MODES):
            raise TunerError(f"serve.compile={self.compile}: use one of {', '.join(COMPILE_MODES)}")
        if not self.contenders or not set(self.contenders) <= set(CONTENDERS):
            raise TunerError(
                f"serve.contenders={self.contenders}: choose from {', '.join(CONTENDERS)}"
            )
        if self.device not in (None, "cpu"):
            raise TunerError(
                f"serve.device={self.device}: use cpu, or choose a GPU with CUDA_VISIBLE_DEVICES"
            )

    def _check_engine(self) -> None:
        if self.engine not in ENGINES:
            raise TunerError(f"serve.engine={self.engine}: use one of {', '.join(ENGINES)}")
        defaults, own = ServeOptions(), _OWN_OPTIONS[self.engine]
        for engine, names in _OWN_OPTIONS.items():
            for name in names:
                if name not in own and getattr(self, name) != getattr(defaults, name):
                    raise TunerError(
                        f"serve.{name} is for serve.engine={engine}, and this is {self.engine}: "
                        f"use {', '.join(f'serve.{option}' for option in own)}"
                    )
        backends = self.backend_names
        if backends is not None and not (backends and all(map(_is_name, backends))):
            raise TunerError(
                f"serve.backends={self.backends}: give default, or names of the server's MoE back "
                "ends, as in [default,triton,moe]"
            )
        if not self.start_timeout_s > 0:
            raise TunerError(f"serve.start_timeout_s={self.start_timeout_s}: use a number above 0")


def _is_name(backend: Any) -> bool:
    return isinstance(backend, str) and bool(re.fullmatch(r"[a-z]\w{0,63}", backend, re.ASCII))
