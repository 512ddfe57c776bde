import gc
import sys

from tuner.serve import client


def test_a_collection_during_a_round_skips_what_was_imported_before_it(tmp_path, monkeypatch):
    (tmp_path / "benchmark_that_counts.py").write_text(
        "import gc, sys\nsys.argv.append(len(gc.get_objects()))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    before = len(gc.get_objects())
    try:
        client.run_module("benchmark_that_counts", [])
    finally:
        gc.unfreeze()
    assert sys.argv[-1] < before / 10
