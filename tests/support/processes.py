"""New interpreters, for what cannot share the tests' own: compiling, and changing global state."""

import os
import re
import subprocess
import sys

from tests.support.paths import ROOT


def run_process(*arguments, cwd=ROOT, **variables):
    """`python *arguments`, which must succeed. Triton compiles there, unless `variables` object."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


def run_python(*arguments, cwd=ROOT, **variables):
    """What `run_process` printed."""
    return run_process(*arguments, cwd=cwd, **variables).stdout


def first_on_path(*folders):
    """A value for PYTHONPATH."""
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def install_entry_points(folder):
    """Make `folder` look as if the package were installed there, with pyproject.toml's plugins."""
    project = (ROOT / "pyproject.toml").read_text()
    found = re.findall(r'^\[project\.entry-points\."(.+)"\]\n(.+) = "(.+)"$', project, re.MULTILINE)
    (metadata := folder / "moe_triton-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: moe-triton\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "".join("[{}]\n{} = {}\n".format(*it) for it in found)
    )
