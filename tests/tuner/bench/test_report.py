"""Tables and plot from saved results. The times here are made up, to have known ratios."""

import sys

import pytest

from tuner.bench.__main__ import main
from tuner.bench.report import markdown
from tuner.bench.results import Reading, Results, Row

SIZES = {"hidden_size": 1000, "intermediate_size": 500, "top_k": 8, "gated": True}


def row(format, tokens, **times):
    readings = {name: Reading("", 0.004, 0.01, us, 2**29) for name, us in times.items()}
    return Row(f"a_{format}", SIZES | {"format": format}, tokens, ["table"], 5.0, readings)


@pytest.fixture
def results():
    rows = [
        row("bf16", 1, moe=10, moe_untuned=20, vllm=50, vllm_tuned=40),
        row("bf16", 64, moe=100, moe_untuned=100, vllm=100, vllm_tuned=130),
        row("fp8", 1, moe=5, moe_untuned=10, vllm=9, vllm_tuned=5),
        row("fp8", 64, moe=80, moe_untuned=80, vllm=400, vllm_tuned=320, deep_gemm=20),
    ]
    rows[0].skipped["deep_gemm"], rows[2].failed["deep_gemm"] = "fp8 only", "no nvcc"
    about = "A GPU", "uniform", "python -m tuner", {"torch": "2"}
    return Results("time", *about, None, rows, ["humming"])


@pytest.mark.parametrize(
    "line",
    [
        "1.00x over the best peer (geometric mean of 4 cells), at worst 0.25x (a_fp8 at T=64)",
        "| moe over the best peer | 2.00 | 0.50 | 1.00 |",
        "| moe over vllm_tuned | 2.00 | 2.00 | 2.00 |",  # Its own tile counts where that is better.
        "| moe over deep_gemm |  | 0.25 | 0.25 |",
        "| moe over moe_untuned | 2.00 | 1.00 | 1.41 |",
        "| a_fp8 | 2.00 | 1.25 | 1.58 |",  # over bf16
        "| a_fp8 | 1 | 5.0 | 5.0 | 10.0 | failed | 9.0 | 5.0 | 1.0% |",
        "(a_fp8 at T=64), with 1 under 0.98",
        "| moe over the best peer in fp8 | 1.00 | 0.25 | 0.50 |",
        "| our fp8 over our bf16 | 2.00 | 1.25 | 1.58 |",
        "| our fp8 over the best peer in bf16 | 8.00 | 1.25 | 3.16 |",
        "Of 4 cells, the best peer was vllm_tuned in 2, vllm in 1, deep_gemm in 1.",
        "Left out by `bench.peers`: humming.",
        "cannot time FlashInfer's CUTLASS",
        "deep_gemm took no part in 1 of 4 cells: fp8 only.",
        "**deep_gemm failed** on a_fp8 at T=1: no nvcc",
    ],
)
def test_the_report_says(results, line):
    assert line in markdown(results)


def test_prefill_has_a_mean_of_its_own(results):
    results.rows = [row("bf16", t, moe=10, vllm=us) for t, us in ((1, 80), (1024, 10), (4096, 40))]
    assert "| 4096 | From 1024 | All |" in markdown(results)
    assert "| moe over vllm | 8.00 | 1.00 | 4.00 | 2.00 | 3.17 |" in markdown(results)


def test_frozen_formats_are_set_against_bf16_in_time_and_memory(results):
    results.measure, results.rows = "frozen", [row("bf16", 8, moe=10), row("int4", 8, moe=15)]
    results.rows[1].readings["moe"].bytes += 100 * 2**20
    assert "| a_int4 | 8 | 1.50 | +100 |" in markdown(results)


def test_lora_is_set_against_peft_in_time_and_memory(results):
    results.measure, results.rows = "lora", [row("bf16", 8, moe=10, peft=20)]
    results.rows[0].readings["moe"].bytes /= 4
    assert "| moe over peft | 2.00 | 2.00 |" in markdown(results)
    assert "| moe's share of peft's memory | 0.25 | 0.25 |" in markdown(results)


def test_our_other_ways_of_calling_are_costs_and_not_peers(results):
    results.measure, results.rows = "invariant", [row("bf16", 8, moe=10, moe_invariant=11)]
    assert "invariant: batch invariance takes 1.10x the time." in markdown(results)


def test_training_counts_18_flop_for_each_gated_weight(results):
    results.measure, results.rows = "training", [row("bf16", 1000, moe=720)]
    assert "720.0 (100 TFLOP/s, 0.500 GiB)" in markdown(results)


def test_the_report_and_plot_are_remade_from_the_json(results, tmp_path, monkeypatch, capsys):
    results.write(path := tmp_path / "run.json")
    monkeypatch.setattr(sys, "argv", ["bench", str(path)])
    main()
    assert (tmp_path / "run.md").read_text().startswith(markdown(results))
    assert markdown(results) in capsys.readouterr().out
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("text", ["", "[]", '{"1": {}}', '{"format_version": 2}', None])
def test_another_file_is_refused_by_name(tmp_path, monkeypatch, capsys, text):
    if text is not None:
        (tmp_path / "run.json").write_text(text)
    monkeypatch.setattr(sys, "argv", ["bench", str(tmp_path / "run.json")])
    with pytest.raises(SystemExit, match="1"):
        main()
    assert "run.json" in capsys.readouterr().err
