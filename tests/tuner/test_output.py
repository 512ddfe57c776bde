"""The tables that the reports share."""

import pytest

from tuner.output import code_span, console_table, markdown_table, plain_text, safe_name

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


def test_a_users_text_makes_no_markup():
    assert plain_text("qwen3_30b _a_ *b* <i>\n") == r"qwen3_30b \_a\_ \*b\* &lt;i&gt;\\n"
    assert code_span("a`b") == "`` a`b ``"
    assert markdown_table([["a|b"]]).startswith(r"| a\|b |")


def test_long_names_fit_a_folder_and_stay_apart():
    names = {safe_name("é" * 300 + end) for end in "ab"}
    assert len(names) == 2 and all(len(name.encode()) <= 240 for name in names)
