"""`python -m tuner`, in the tests' own process."""

import logging
import sys

import pytest

from tuner.__main__ import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def run(words, *more, out=True):
        """The status, the output and the errors. Each of `more` is one word."""
        monkeypatch.setattr(
            sys, "argv", ["tuner", *[f"out={tmp_path}"] * out, *words.split(), *more]
        )
        monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
        monkeypatch.setattr(logging.root, "handlers", [])  # Hydra installs its own.
        try:
            status = main()
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run
