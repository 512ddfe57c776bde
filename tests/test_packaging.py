"""A wheel holds the whole project, and works away from the checkout."""

import shutil
import zipfile
from importlib.metadata import distributions

import pytest

import moe
from moe.integrations.vllm.plugin import register
from tests.support.paths import ROOT
from tests.support.processes import first_on_path, run_process, run_python

pytestmark = pytest.mark.xdist_group("wheel")

FOLDERS = {"moe": "moe", "tuner": "tuner", "conf": "tuner/conf"}  # in the checkout: in the wheel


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
    run_python("-c", "from setuptools.build_meta import build_wheel as b; b('dist')", cwd=source)
    (wheel,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


def test_the_wheel_holds_every_module_config_and_table(site):
    expected = {place / name for folder, place in FOLDERS.items() for name in files(ROOT / folder)}
    packed = {name for name in files(site) if not name.parts[0].endswith(".dist-info")}
    assert packed == expected


def test_the_wheel_has_the_librarys_version(site):
    assert (site / f"moe_triton-{moe.__version__}.dist-info").is_dir()


def test_the_wheel_offers_vllm_its_plugin(site):
    (found,) = distributions(path=[str(site)])
    (plugin,) = found.entry_points.select(group="vllm.general_plugins")
    assert plugin.load() is register


@pytest.mark.compiles
def test_the_tuner_runs_from_the_wheel_and_starts_clean_without_numpy(site, tmp_path):
    """The README's first command, for one batch size. NumPy and matplotlib are no dependencies."""
    (hidden := tmp_path / "hidden").mkdir()
    (hidden / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(numpy=None, matplotlib=None)"
    )
    overrides = ["model=qwen3_235b", "hw=b200", "dtype=fp8", "tp=4", "batch_sizes=1", "workers=1"]
    done = run_process(
        "-m", "tuner", *overrides, cwd=tmp_path, PYTHONPATH=first_on_path(hidden, site)
    )
    assert "E=128,N=384" in done.stdout
    assert "NumPy" not in done.stdout + done.stderr


def test_the_library_runs_from_the_wheel_and_imports_little(site, tmp_path):
    script = """
import sys
sys.modules["numpy"] = None
import moe, torch
print(moe.__file__)
print(sorted({"hydra", "omegaconf", "transformers", "matplotlib", "tuner"} & set(sys.modules)))
print(torch.cuda.is_initialized())
print(list(moe.MoELayer(16, 8, 4, 2)(torch.randn(3, 16)).shape))
"""
    done = run_process("-c", script, cwd=tmp_path, PYTHONPATH=first_on_path(site))
    assert done.stdout.splitlines() == [str(site / "moe/__init__.py"), "[]", "False", "[3, 16]"]
    assert "NumPy" not in done.stderr
