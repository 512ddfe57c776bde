"""The overrides of `mode=serve`. Nothing here imports torch."""

# ruff: noqa: RUF009 (the calls return dataclass fields)

from dataclasses import dataclass
from typing import Any

from tuner.config.fields import as_list, counts_field, name_field, names_field, path_field
from tuner.errors import TunerError

CONTENDERS = ("default", "untuned", "tuned")
COMPILE_MODES = ("graphs", "inductor", "none")


@dataclass
class ServeOptions:
    """The `serve.*` overrides."""

    weights: str | None = path_field()  # a checkpoint's folder or hub id
    layers: int | None = None  # keep only the first so many
    input_len: int = 256
    output_len: int = 32
    concurrency: Any = counts_field([1, 16, 64])  # a list, or one number
    rounds: int = 3  # timed batches for each contender and concurrency
    compile: str | None = name_field()  # how decoding steps run: graphs on a GPU, none on the CPU
    contenders: list[str] = names_field(list(CONTENDERS))
    device: str | None = name_field()  # "cpu" tries the benchmark out without a GPU

    @property
    def concurrencies(self) -> list[int]:
        return as_list(self.concurrency)

    def check(self) -> None:
        if not self.concurrencies or any(type(n) is not int or n < 1 for n in self.concurrencies):
            raise TunerError(
                f"serve.concurrency={self.concurrency}: give counts of 1 or more, as in [1,16,64]"
            )
        for name, least in (("layers", 1), ("input_len", 2), ("output_len", 2), ("rounds", 1)):
            if (value := getattr(self, name)) is not None and value < least:
                raise TunerError(f"serve.{name}={value}: use {least} or more")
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
