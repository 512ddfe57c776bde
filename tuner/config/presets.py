"""The YAML files of conf/, where they are read without Hydra."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from tuner.config.schema import group_files
from tuner.errors import TunerError

# What reading YAML raises. Hydra lets these through as they are.
YAML_ERRORS = (yaml.YAMLError, UnicodeDecodeError, RecursionError)


def presets(group: str) -> dict[str, dict[str, Any]]:
    """The fields of each of a group's files, by its name."""
    return {name: dict(_read(path)) for name, path in group_files(group).items()}


def yaml_fault(error: Exception, path: Path | str = "a YAML file") -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"{path} is not in UTF-8: save it so"
    if isinstance(error, RecursionError):
        return f"{path} is nested too deeply: write one `name: value` a line"
    remedy = "indent with spaces, not tabs" if "'\\t'" in str(error) else "correct it"
    return f"not valid YAML ({' '.join(str(error).split())}): {remedy}"


@cache
def _read(path: Path) -> dict[str, Any]:
    try:
        fields: Any = OmegaConf.to_container(OmegaConf.load(path))
    except YAML_ERRORS as error:
        raise TunerError(yaml_fault(error, path)) from None
    if not isinstance(fields, dict):
        raise TunerError(f"{path} holds a list: write one `name: value` a line")
    return fields
