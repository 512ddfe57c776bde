"""The JSON reader that tables, the servers' files and models' configs share."""

import re
from pathlib import Path

import pytest

from moe.hf.source import load_config
from moe.tables.files import read_json


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_encoding_is_detected(tmp_path: Path, encoding: str) -> None:
    (path := tmp_path / "a.json").write_text('{"é": 1}', encoding=encoding)
    assert read_json(path) == {"é": 1}


@pytest.mark.parametrize(
    ("text", "fault"),
    [("", "not valid JSON"), ("[]", "holds a list"), ('{"a": {"b": 1, "b": 2}}', "'b' appears")],
)
def test_an_error_names_the_file_the_fault_and_the_remedy(
    tmp_path: Path, text: str, fault: str
) -> None:
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{fault}.*tune again"):
        read_json(path, "tune again")


def test_a_missing_file_is_a_value_error(tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="cannot be read"):
        read_json(tmp_path / "absent.json")


def test_a_models_config_may_repeat_a_key(tmp_path: Path) -> None:
    (tmp_path / "config.json").write_text('{"a": 1, "a": 2}')
    assert load_config(tmp_path) == {"a": 2}
