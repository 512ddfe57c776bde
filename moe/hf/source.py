"""A model's files, in a folder or on the hub. Only JSON and safetensors are ever opened."""

import importlib
import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from moe.tables.files import read_json, user_path

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    name: str  # a folder or a hub id
    revision: str | None = None

    def __post_init__(self) -> None:
        if Path(self.name).is_dir():
            if self.revision is not None:
                raise ValueError(f"revision={self.revision!r} is for hub ids: drop it for a folder")
        elif not _HUB_ID.fullmatch(self.name) or self.name.endswith((".json", ".safetensors")):
            raise ValueError(
                f"{self.name!r} was not found: pass a model's folder, or a hub id such as "
                "Qwen/Qwen3-30B-A3B"
            )

    @classmethod
    def of(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Source":
        """A file stands for the folder that holds it."""
        path = _expand(name)
        if path.is_file():
            return cls(str(path.parent), revision)
        return cls(str(path) if path.is_dir() else os.fspath(name), revision)

    def find(self, file: str) -> Path | None:
        """The file's local path, after downloading it if need be; None if the model has none."""
        if Path(self.name).is_dir():
            path = Path(self.name, file)
            return path if path.is_file() else None
        hub = require("huggingface_hub", f"fetching {self.name}")
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
        except hub.errors.EntryNotFoundError:  # also when offline, for a file not in the cache
            return None
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"{self.name!r} is no folder, and the hub did not give its {file} ({reason}): "
                "check the name, and run `hf auth login` if the model is gated"
            ) from error

    def config(self) -> dict[str, Any]:
        path = self.find("config.json")
        if path is None:
            raise ValueError(
                f"found no config.json in {self.name!r}: pass the model's own folder, or the id "
                "of a model on a hub that can be reached"
            )
        return read_model_json(path)


def load_config(config: Any) -> dict[str, Any]:
    """The fields of a dict, a config object, a config.json, its folder or a hub id."""
    if isinstance(config, str | os.PathLike):
        path = _expand(config)
        if path.is_file() and not path.name.endswith((".safetensors", ".index.json")):
            return read_model_json(path)
        return Source.of(config).config()
    if isinstance(config, Mapping):
        return dict(config)
    if hasattr(config, "to_dict"):
        return config.to_dict()
    if hasattr(config, "__dict__"):
        return dict(vars(config))
    raise ValueError(f"config={config!r}: pass a dict, a config object, a path or a hub id")


def read_model_json(path: Path, **limit: int) -> dict[str, Any]:
    """A repeated key is accepted, since transformers loads such files."""
    return read_json(path, "fix it or fetch it again", allow_repeats=True, **limit)


def _expand(name: Any) -> Path:
    try:
        path = user_path(os.fspath(name))
        path.exists()
    except (OSError, TypeError) as error:
        raise ValueError(
            f"{reprlib.repr(name)} is no path ({getattr(error, 'strerror', error)}): pass a "
            "model's folder, or a hub id"
        ) from None
    return path


def require(package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {package}: install this package with its `hf` extra, as in "
            'pip install ".[hf]"'
        ) from error
