"""Measured times stay valid for as long as the code that was timed."""

from pathlib import Path

import pytest

import moe
from moe.tables.table import _TIMED_CODE, code_digest

CODE = 'def step(x):\n    """One step."""\n    return x + 1  # a reason\n'


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("a reason", "another", True),
        ("One step.", "A step.", True),
        ("def", '"""A module."""\n\n\ndef', True),
        ("x + 1", "(x\n+ 1)", True),
        ("x + 1", "x + 2", False),
    ],
)
def test_only_the_code_counts(tmp_path: Path, old: str, new: str, same: bool) -> None:
    (before := tmp_path / "before.py").write_text(CODE)
    (after := tmp_path / "after.py").write_text(CODE.replace(old, new))
    assert (code_digest([before]) == code_digest([after])) == same


def test_the_digest_is_the_same_on_every_python(tmp_path: Path) -> None:
    """Python 3.10 writes this code back in its own way, and 3.12 gives it another tree."""
    (path := tmp_path / "code.py").write_text(
        "class A:\n def f(a, b):\n  for x, y in a[0, :]: (x, y) = lambda: 0, f\"{a['k']!r:>{b}}\""
    )
    assert code_digest([path]) == "c10b5a70d9cd"


@pytest.mark.parametrize("pattern", _TIMED_CODE)
def test_every_hashed_place_exists(pattern: str) -> None:
    assert any(Path(moe.__file__).parent.glob(pattern))
