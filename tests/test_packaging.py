"""A wheel holds the whole project, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {"moe": "moe", "tuner": "tuner", "conf": "tuner/conf"}  # in the checkout: in the wheel


def python(*arguments, cwd, first_on_path=()):
    path = os.pathsep.join(filter(None, [*map(str, first_on_path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "0"}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths if path.is_file()}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """An unpacked wheel. It is built from a copy, so that no earlier build can leak into it."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-c", "from setuptools.build_meta import build_wheel; build_wheel('dist')", cwd=source)
    (wheel,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


def test_the_wheel_holds_every_module_config_and_table(site):
    expected = {place / name for folder, place in FOLDERS.items() for name in files(ROOT / folder)}
    packed = {name for name in files(site) if not name.parts[0].endswith(".dist-info")}
    assert packed == expected


def test_the_tuner_runs_from_the_wheel(site, tmp_path):
    overrides = ["mode=plan", "model=qwen3_235b", "hw=h100", "dtype=fp8", "tp=4"]
    printed = python("-m", "tuner", *overrides, cwd=tmp_path, first_on_path=[site])
    assert "E=128,N=384" in printed


def test_the_library_runs_from_the_wheel_and_imports_little(site, tmp_path):
    script = """
import sys, torch, moe
print(moe.__file__)
print(sorted({"hydra", "omegaconf", "transformers", "matplotlib", "tuner"} & set(sys.modules)))
print(torch.cuda.is_initialized())
print(list(moe.MoELayer(16, 8, 4, 2)(torch.randn(3, 16)).shape))
"""
    printed = python("-c", script, cwd=tmp_path, first_on_path=[site])
    assert printed.splitlines() == [str(site / "moe" / "__init__.py"), "[]", "False", "[3, 16]"]
