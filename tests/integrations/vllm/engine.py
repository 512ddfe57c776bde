"""Runs one vLLM engine on a checkpoint, and saves its log-probabilities.

python -m tests.integrations.vllm.engine FOLDER BACKEND MODE OUT.json

MODE is `eager`, `graphs`, or `captured` for CUDA graphs without torch.compile.
"""

import json
import os
import sys
from pathlib import Path

import torch
import triton

from moe.integrations.vllm.plugin import register
from moe.ops import route

VOCABULARY = 512
BATCHES = ((9,), (30,) * 3, (100, 90, 80, 70, *range(4, 16)))  # the prompts' lengths


def log_probabilities(llm):
    """For each request: its tokens, the prompt's length, and the likeliest at each position."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=12, ignore_eos=True, logprobs=8, prompt_logprobs=8,
        detokenize=False,
    )  # fmt: skip
    generator, requests = torch.Generator().manual_seed(0), []
    for lengths in BATCHES:
        prompts = [torch.randint(VOCABULARY, (n,), generator=generator).tolist() for n in lengths]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        for done in llm.generate(inputs, sampling, use_tqdm=False):
            prompt, (output,) = list(done.prompt_token_ids), done.outputs
            positions = [*list(done.prompt_logprobs)[1:], *output.logprobs]
            likeliest = [[(token, it.logprob) for token, it in top.items()] for top in positions]
            requests.append((prompt + list(output.token_ids), len(prompt), likeliest))
    return requests


def layers_of(model):
    return [module for module in model.modules() if hasattr(module, "w2_weight")]


def watch_compiles(names):
    theirs = triton.knobs.runtime.jit_post_compile_hook

    def note(**details):
        names.append(f"{details['fn'].module}.{details['fn'].name}")
        return theirs and theirs(**details)

    triton.knobs.runtime.jit_post_compile_hook = note


def watch_our_router(counts):
    """Note the token count of each call. A CUDA graph's call is noted as it is captured."""
    operator = route._call_route_tokens

    def note(x, *rest):
        counts.add(len(x))
        return operator(x, *rest)

    route._call_route_tokens = note


def main(folder, backend, mode, out):
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    import vllm

    register()  # The package need not be installed.
    watch_our_router(routed := set())
    uncompiled = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"} if mode == "captured" else {}
    graphs = {"compilation_config": {"cudagraph_capture_sizes": [1, 4, 16], **uncompiled}}
    llm = vllm.LLM(
        folder, moe_backend=backend, skip_tokenizer_init=True, enable_prefix_caching=False,
        max_model_len=128, max_num_seqs=16, max_num_batched_tokens=512,
        kv_cache_memory_bytes=2**26, gpu_memory_utilization=0.01,
        **({"enforce_eager": True} if mode == "eager" else graphs),
    )  # fmt: skip
    (layers,), compiled = llm.apply_model(layers_of), []
    watch_compiles(compiled)
    weights = getattr(layers[0].quant_method, "layer_weights", None)
    values = [weight for layer in layers for weight in (layer.w13_weight, layer.w2_weight)]
    found = {
        "allocated": torch.cuda.memory_allocated(),
        "requests": log_probabilities(llm),
        "compiled": compiled,
        "routed": sorted(routed),
        "experts": type(layers[0].quant_method.moe_kernel.fused_experts).__name__,
        "format": weights and weights.format,
        "bytes": [weight.untyped_storage().nbytes() for weight in values],
    }
    Path(out).write_text(json.dumps(found))
    if backend.startswith("moe") and mode != "eager":
        for layer in layers:
            layer.w2_weight.data.zero_()
        llm.collective_rpc("reload_weights")
        Path(out).write_text(json.dumps(found | {"reloaded": log_probabilities(llm)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
