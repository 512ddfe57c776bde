"""`mode=serve` on tiny models."""

import json
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moe
from moe.tables.lookup import FOLDER_VARIABLE, tuned_tiles
from tests.hf import tiny
from tests.hf.tiny import transformers
from tuner import serve
from tuner.config.compose import compose_job
from tuner.errors import TunerError
from tuner.serve.architectures import ARCHITECTURES
from tuner.serve.model import make_config
from tuner.serve.transformers import graphs, runner
from tuner.serve.transformers.measure import Metrics, Round, measure

SMALL = ["mode=serve", "serve.input_len=4", "serve.output_len=3", "serve.rounds=2"]


@pytest.fixture(autouse=True)
def plain_cpu_path(monkeypatch):
    """Whole models are too slow for Triton's interpreter."""
    monkeypatch.setattr("moe.ops.library.INTERPRETED", False)
    moe.register_transformers()


def cpu_job(folder, *overrides):
    return compose_job([*SMALL, "serve.device=cpu", f"out={folder}", *overrides])


def saved(folder):
    (path,) = (folder / "serve").glob("*.json")
    return json.loads(path.read_text()), path.with_suffix(".md").read_text()


def test_every_contender_is_reported_at_every_concurrency(tmp_path, capsys):
    tiny.make_config("qwen3_moe", num_hidden_layers=3).save_pretrained(tmp_path)
    job = cpu_job(tmp_path, f"hf_model={tmp_path}", "serve.concurrency=[1,3]", "serve.layers=2")
    assert "x transformers) at concurrency 3" in serve.run(job)
    record, text = saved(tmp_path)
    assert (record["device"], record["layers"], record["weights"]) == ("the CPU", 2, None)
    assert [(r["concurrency"], r["contender"], r["requests"]) for r in record["results"]] == [
        (n, name, 2 * n) for n in (1, 3) for name in ("default", "untuned", "tuned")
    ]
    assert all(result["agreement"] == 1 for result in record["results"])
    assert f"{record['results'][-1]['itl_ms']['p99']:.2f}" in text
    assert text.split("\n\n")[-1] in capsys.readouterr().out


def test_real_weights_run_and_a_result_survives_a_later_failure(tmp_path, monkeypatch):
    stock = tiny.make_model("mixtral")
    stock.save_pretrained(tmp_path)
    failures = iter([None, torch.OutOfMemoryError(), KeyboardInterrupt()])

    def failing(model, *settings):
        assert torch.equal(model.lm_head.weight, stock.lm_head.weight.bfloat16())
        if failure := next(failures):
            raise failure
        return measure(model, *settings)

    monkeypatch.setattr(runner, "measure", failing)
    with pytest.raises(KeyboardInterrupt):
        serve.run(cpu_job(tmp_path, f"hf_model={tmp_path}", "serve.concurrency=2"))
    record, text = saved(tmp_path)
    assert [result.get("error") for result in record["results"]] == [None, "out of memory"]
    assert "out of memory" in text and f"weights of {tmp_path}" in text


def test_only_the_tuned_contender_sees_tables(tmp_path, monkeypatch):
    """The table is a vLLM file, the simplest that the look-up takes."""
    tiny.make_config("qwen3_moe").save_pretrained(tmp_path)
    job, seen = cpu_job(tmp_path, f"hf_model={tmp_path}", "serve.concurrency=1"), []
    tile = {f"BLOCK_SIZE_{side}": 16 for side in "MNK"} | {"GROUP_SIZE_M": 1}
    table = tmp_path / f"E=8,N=16,device_name={job.gpu.name}.json"
    table.write_text(json.dumps({"1": tile | {"num_warps": 4, "num_stages": 2}}))
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))

    def looking(model, *settings):
        seen.append(
            (model.config._experts_implementation, bool(tuned_tiles(job.shape, 1, job.gpu)))
        )
        return measure(model, *settings)

    monkeypatch.setattr(runner, "measure", looking)
    serve.run(job)
    assert seen[0][0] in ("grouped_mm", "auto") and seen[1:] == [("moe", False), ("moe", True)]


def test_metrics_follow_their_definitions():
    tokens = torch.zeros(4, 3)
    metrics = Metrics.of([Round([0.1, 0.2, 0.5], tokens), Round([0.3, 0.4, 0.5], tokens)], 7)
    rates = metrics.requests_per_s, metrics.output_tokens_per_s, metrics.total_tokens_per_s
    assert rates == pytest.approx((8, 24, 80))
    assert vars(metrics.ttft_ms) == pytest.approx({"mean": 200, "median": 200, "p99": 300})
    assert vars(metrics.tpot_ms) == pytest.approx({"mean": 150, "median": 150, "p99": 200})
    assert vars(metrics.itl_ms) == pytest.approx({"mean": 150, "median": 100, "p99": 300})


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats operators on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        waits_for_host = ("aten::_local_scalar_dense", "aten::nonzero", "aten::lift_fresh")
        assert operator.name() not in waits_for_host
        self.calls.append((operator, args, kwargs or {}, operator(*args, **(kwargs or {}))))
        return self.calls[-1][-1]

    def run_and_record(self, step):
        with self:
            output = step()

        def replay():
            for operator, args, kwargs, old in self.calls:
                if not operator.is_view:
                    new = operator(*args, **kwargs)
                    pairs = (
                        [(old, new)]
                        if isinstance(old, torch.Tensor)
                        else zip(old, new, strict=True)
                    )
                    for kept, fresh in pairs:
                        kept.copy_(fresh)
            return output

        return output, replay


@pytest.mark.parametrize("implementation", ["batched_mm", "moe"])
@pytest.mark.parametrize(
    ("family", "fields"),
    [("qwen3_moe", {}), ("gpt_oss", {"sliding_window": 3}), ("qwen3_next", {})],
)
def test_replayed_decoding_gives_the_plain_text(
    family, fields, implementation, device, monkeypatch
):
    if device == "cpu":
        monkeypatch.setattr(graphs, "run_and_record", Recording().run_and_record)
    model = tiny.make_model(family, initializer_range=0.2, **fields).to(device)
    model.generation_config = transformers.GenerationConfig()
    model.set_experts_implementation(implementation)
    prompts = torch.randint(64, (3, 2, 4), device=device)
    rounds = measure(model, prompts, 6, "graphs")
    for batch, (times, tokens) in zip(prompts[1:], rounds, strict=True):
        assert len(times) == 6
        assert torch.equal(tokens, model.generate(batch, max_new_tokens=6)[:, 4:].cpu())


@pytest.mark.gpu
def test_the_default_settings_run_on_a_gpu(tmp_path):
    tiny.make_config("qwen3_moe").save_pretrained(tmp_path)
    serve.run(
        compose_job([*SMALL, f"hf_model={tmp_path}", f"out={tmp_path}", "serve.concurrency=2"])
    )
    record, _ = saved(tmp_path)
    assert record["compile"] == "graphs" and record["device"] == torch.cuda.get_device_name()
    assert [result["requests"] for result in record["results"]] == [4, 4, 4]


BILLIONS = {
    "qwen3_30b": 30.5,
    "qwen3_235b": 235,
    "qwen3_next": 80,
    "glm45": 355,
    "glm45_air": 106,
    "deepseek_v3": 671,
    "kimi_k2": 1026,
    "nemotron_nano": 31.6,
    "mixtral_8x7b": 46.7,
    "gpt_oss_120b": 117,
    "gpt_oss_20b": 21,
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_listed_model_has_its_published_parameter_count(name, tmp_path):
    job = cpu_job(tmp_path, f"model={name}")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(make_config(job))
    assert model.num_parameters() / 1e9 == pytest.approx(BILLIONS[name], rel=0.01)
    assert make_config(replace(job, serve=replace(job.serve, layers=5))).num_hidden_layers == 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=qwen3_30b serve.concurrency=0", "serve.concurrency=0"),
        ("model=qwen3_30b serve.output_len=1", "serve.output_len=1"),
        ("model=qwen3_30b serve.compile=graphs", "needs a GPU"),
        ("model=qwen3_30b serve.contenders=[vllm]", "choose from"),
        ("model=qwen3_30b serve.layers=49", "only 48"),
        ("model=qwen3_30b tp=2", "one GPU"),
        ("model=qwen3_30b dtype=int4", "dtype=int4"),
        ("model=qwen3_30b hw=mi300x serve.device=null", "only measures"),
        ("model=deepseek_v3 serve.layers=3", "raise serve.layers"),
        ("model=llama4_scout", "cannot build"),
    ],
)
def test_what_cannot_run_is_refused_before_any_weight_is_made(overrides, message, tmp_path):
    with pytest.raises(TunerError, match=message):
        serve.run(cpu_job(tmp_path, *overrides.split()))
