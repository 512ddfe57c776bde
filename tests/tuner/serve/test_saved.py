"""Results that an earlier release saved give their report again."""

import json

import pytest

from tests.support.paths import SAMPLES
from tuner.serve.__main__ import document_of


def figures(text, title):
    line = next(line for line in text.splitlines() if line.startswith(f"| {title}"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_saved_vllm_results_give_their_report():
    text = document_of(SAMPLES / "c9a5c8e/serve/vllm.json")
    assert figures(text, "Concurrency 4") == ["default", "triton", "moe_bf12"]
    assert figures(text, "Output tokens/s over default") == ["1.000x", "0.800x", "1.200x"]
    assert figures(text, "moe_bf12")[:4] == ["MoeExperts", "1.5", "0.00", "1024"]
    assert "`moe` **was not timed**" in text and "\nvllm bench serve --model outputs" in text


def test_saved_transformers_results_give_their_report():
    text = document_of(SAMPLES / "c9a5c8e/serve/transformers.json")
    assert figures(text, "Output tokens/s") == ["349.39", "192.09", "257.89"]


@pytest.mark.parametrize(
    ("body", "message"),
    [({"format_version": 2}, "upgrade it"), ({"engine": "vllm"}, "holds no serving results")],
)
def test_another_file_is_refused(tmp_path, body, message):
    (path := tmp_path / "other.json").write_text(json.dumps(body))
    with pytest.raises(ValueError, match=message):
        document_of(path)
