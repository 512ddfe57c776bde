"""The tables that the reports share."""

import pytest

from tuner.output import console_table, markdown_table

ROWS = [["Shape", "Tokens"], ["a", "1"]]


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ({}, ["| Shape | Tokens |", "| --- | ---: |", "| a | 1 |"]),
        ({"figures": False}, ["| Shape | Tokens |", "| --- | --- |", "| a | 1 |"]),
        ({"padded": True}, ["| Shape | Tokens |", "| ----- | -----: |", "| a     |      1 |"]),
    ],
)
def test_markdown(options, lines):
    assert markdown_table(ROWS, **options).splitlines() == lines


def test_the_console_aligns_right():
    assert console_table(ROWS).splitlines() == ["Shape  Tokens", "    a       1"]
