"""A real model through real vLLM servers: our back ends' perplexity against the default's.

    pytest tests/tuner/serve/servers/test_granite.py --download -s

It downloads 2.7 GB, and quantises copies of it. Up to three servers for each selected format
start side by side, in at most 50 GB of GPU memory. `-s` shows the figures.
"""

import json
import math
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
import torch

import moe
from moe.formats.registry import get_format
from moe.integrations.serving.backends import served_format
from tuner.config.compose import compose_job
from tuner.serve.engines import HOST
from tuner.serve.process import ServerProcess, StartError, free_ports
from tuner.serve.quantization import quantization_config

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.vllm,
    pytest.mark.download,
    pytest.mark.xdist_group("granite"),
]

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
FORMATS = ("bf16", "fp8", "int4", "mxfp4", "nvfp4")
# Rounding moves each token's log-probability at random. Overlapping windows score every token in
# many contexts, which averages that out. Short windows go one at a time, to the decoding kernels.
LONG, SHORT, STRIDE = 256, 16, 16
OVERRIDES = [
    *("mode=serve", "serve.engine=vllm", "serve.side_by_side=true", "serve.concurrency=8"),
    *(f"serve.input_len={LONG}", "serve.output_len=2"),
    "serve.vllm_args=--enforce-eager --max-num-batched-tokens 1024 --no-enable-flashinfer-autotune",
]
PROJECTIONS = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}


def save_quantized(source, format, folder, device):
    """Only the experts are quantised. Each gets its own tensors, as quantising tools do it."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*", ".*"))
    tensors, kept = {}, ["lm_head"]
    for path in Path(source).glob("*.safetensors"):
        for name, weight in load_file(path).items():
            module = name.removesuffix(".weight")
            block, _, fused = module.rpartition(".")
            if fused not in PROJECTIONS:
                tensors[name] = weight
                kept.append(module)
                continue
            packed, count = moe.quantize(weight.to(device), format), len(PROJECTIONS[fused])
            for part, projection in enumerate(PROJECTIONS[fused]):
                for key, stacked in stored(packed.shard(1, part, count), format).items():
                    for expert, tensor in enumerate(stacked.cpu()):
                        tensors[f"{block}.experts.{expert}.{projection}.{key}"] = tensor.clone()
    save_file(tensors, folder / "model.safetensors")
    settings = quantization_config(format, get_format(format).block, "granitemoe", 0)
    settings |= {"ignored_layers": kept} if format == "fp8" else {}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def stored(packed, format):
    if format == "fp8":
        return {"weight": packed.values, "weight_scale_inv": packed.scales}
    if format == "mxfp4":
        return {"weight_packed": packed.values, "weight_scale": packed.scales.view(torch.uint8)}
    if format == "nvfp4":
        overall = packed.global_scales.flatten()
        scales = {"weight_scale_2": overall, "input_scale": torch.ones_like(overall)}
        return {"weight": packed.values, "weight_scale": packed.scales, **scales}
    return {
        "weight_packed": packed.values.view(torch.int32),
        "weight_scale": packed.scales.bfloat16(),
        "weight_shape": torch.tensor(packed.shape[1:]).repeat(packed.shape[0], 1),
    }


def log_probabilities(port, prompts):
    """Those of each prompt's tokens after its first."""
    body = {"prompt": prompts, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
    with closing(HTTPConnection(HOST, port, timeout=600)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        answer = json.loads(connection.getresponse().read())
    assert "choices" in answer, answer
    return [
        position[str(token)]["logprob"]
        for choice in answer["choices"]
        for token, position in zip(
            prompts[choice["index"]][1:], choice["prompt_logprobs"][1:], strict=True
        )
    ]


def perplexities(deployment, server, tokens):
    """By the windows' length. A server that cannot be used gives the reason."""
    try:
        server.wait_until_ready(900)
    except StartError as error:
        return f"{error}; see {deployment.log}"
    if objection := deployment.objection(server.log_text()):
        return objection
    windows = {
        length: [tokens[i : i + length] for i in range(0, len(tokens) - length, STRIDE)]
        for length in (LONG, SHORT)
    }
    scores = {
        LONG: log_probabilities(server.port, windows[LONG]),
        SHORT: [p for window in windows[SHORT] for p in log_probabilities(server.port, [window])],
    }
    found = {length: math.exp(-statistics.fmean(values)) for length, values in scores.items()}
    return found | deployment.facts(server.log_text())


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """A function from a format and a back end to that server's perplexities and facts."""
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    from tuner.serve.comparison import BackendComparison
    from tuner.serve.groups import form_groups

    root = tmp_path_factory.mktemp("granite")
    source = snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    text = Path(__file__).with_name("passage.txt").read_text(encoding="utf-8")
    tokens, futures = AutoTokenizer.from_pretrained(source)(text).input_ids, {}
    selected = [it.callspec.params for it in request.session.items if it.path == request.path]
    formats = dict.fromkeys(it["format"] for it in selected)
    ports = iter(free_ports(3 * len(formats)))
    with ThreadPoolExecutor(3 * len(formats)) as pool, ExitStack() as cleanup:
        for format in formats:
            folder = source
            if format != "bf16":
                folder = save_quantized(source, format, root / format, "cuda")
            job = compose_job([*OVERRIDES, f"hf_model={folder}", f"dtype={format}", f"out={root}"])
            (group,) = form_groups([BackendComparison(job).deployments])
            for it, port in zip(group, ports, strict=False):
                command = it.engine.server.module, it.serve_words(port)
                server = ServerProcess(*command, port, it.environment(), it.log)
                cleanup.callback(server.stop)
                futures[format, it.backend] = server, pool.submit(perplexities, it, server, tokens)
        for server, future in futures.values():
            future.exception()
            server.interrupt()

    def result(format, backend):
        found = futures[format, backend][1].result()
        assert isinstance(found, dict), f"{backend} in {format}: {found}"
        return found

    return result


@pytest.mark.parametrize(
    ("format", "backend", "baseline", "bound"),
    [
        *((format, "moe", "default", 0.005) for format in FORMATS),
        ("bf16", "moe_bf12", "default", 0.005),
        ("fp8", "moe_fp7", "moe", 0.002),
        ("int4", "moe_a8", "moe", 0.01),
        ("mxfp4", "moe_a8", "moe", 0.01),
    ],
)
def test_perplexity_stays_near_the_baselines(served, format, backend, baseline, bound):
    ours = served(format, backend)
    print(f"\n{format} {backend}: {ours[LONG]:.4f}, and {ours[SHORT]:.3f} in short windows")
    theirs = served(format, baseline)
    print(f"{baseline} ({theirs['experts']}): {theirs[LONG]:.4f}, and {theirs[SHORT]:.3f}")
    assert served_format(backend, format) in ours["formats"] and not ours["declined"]
    assert ours[LONG] == pytest.approx(theirs[LONG], rel=bound)
    assert ours[SHORT] == pytest.approx(theirs[SHORT], rel=0.03)  # These are far fewer tokens.
    assert theirs[LONG] < 50  # Two servers that both misread the checkpoint could agree too.
