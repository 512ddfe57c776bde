"""A safetensors checkpoint, single or sharded. A shard is fetched and opened only when needed."""

from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor

from moe.hf.source import Source, read_model_json, require

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MOST_INDEX_BYTES = 2**28  # It names every tensor of every expert.


class Checkpoint:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._safetensors = require("safetensors", "from_pretrained")
        self._opened: dict[str, Any] = {}
        self.files = self._list_files()  # by tensor name

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._slice(name).get_shape())

    def dtype(self, name: str) -> torch.dtype:
        return (self._slice(name)[:0] if self.shape(name) else self.read(name)).dtype

    def read(self, name: str, expert: int | None = None) -> Tensor:
        """A tensor, or one expert's part of it. It maps the file: only what is used gets read."""
        if expert is None:
            self._slice(name)
            return self._open(self.files[name]).get_tensor(name)
        if expert >= (count := (*self.shape(name), 0)[0]):
            raise ValueError(f"{name} stacks {count} experts: check num_experts=")
        return self._slice(name)[expert]

    def _slice(self, name: str) -> Any:
        try:
            return self._open(self.files[name]).get_slice(name)
        except self._safetensors.SafetensorError:
            raise ValueError(
                f"{self.files[name]} lacks {name}, which {_INDEX} puts there: fetch "
                f"{self.source.name} again"
            ) from None

    def _list_files(self) -> dict[str, str]:
        index = self.source.find(_INDEX)
        if index is not None:
            files = read_model_json(index, most_bytes=_MOST_INDEX_BYTES).get("weight_map")
            if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
                raise ValueError(f"{index} has no weight_map of file names: fetch it again")
            return files
        if self.source.find(_SINGLE) is None:
            raise ValueError(
                f"{self.source.name} has neither {_SINGLE} nor {_INDEX}: convert it to "
                "safetensors. Pickled files (.bin, .pt) can run code, and are never opened"
            )
        return dict.fromkeys(self._open(_SINGLE).keys(), _SINGLE)

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            place = PurePosixPath(file)
            if place.suffix != ".safetensors" or place.is_absolute() or ".." in place.parts:
                raise ValueError(
                    f"{_INDEX} names {file!r}: only safetensors files inside the model's folder "
                    "are read"
                )
            path = self.source.find(file)
            if path is None:
                raise ValueError(
                    f"{self.source.name} lacks {file}, which holds the layer: fetch it"
                )
            try:
                self._opened[file] = self._safetensors.safe_open(path, framework="pt")
            except self._safetensors.SafetensorError as error:
                raise ValueError(
                    f"{path} is not a whole safetensors file ({error}): fetch it again, with "
                    "`git lfs pull` if it came from git"
                ) from None
        return self._opened[file]
