"""Runs one SGLang engine on a checkpoint, updates its weights twice, and saves what it computes.

python -m tests.integrations.sglang.engine FIRST_FOLDER SECOND_FOLDER OPTIONS_AS_JSON OUT.json
"""

import json
import os
import sys
from pathlib import Path

import torch

from tests.integrations.sglang.checkpoints import VOCABULARY

BATCHES = ((9,), (30,) * 3, (100, 90, 80, 70, *range(4, 16)))  # These are the prompts' lengths.
WATCHED = list(range(16))
OPTIONS = {
    "skip_tokenizer_init": True, "disable_radix_cache": True, "host": "127.0.0.1",
    "attention_backend": "triton", "sampling_backend": "pytorch", "grammar_backend": "none",
    "mem_fraction_static": 0.97, "max_total_tokens": 4096, "max_running_requests": 16,
    "context_length": 256, "chunked_prefill_size": 512, "log_level": "info",
    "cuda_graph_bs_decode": [1, 4, 16], "cuda_graph_bs_prefill": [16, 128, 512],
}  # fmt: skip


def batches():
    generator = torch.Generator().manual_seed(0)
    for lengths in BATCHES:
        yield [torch.randint(VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


def log_probabilities(engine):
    """For each request and step: the token that was chosen, and the `WATCHED` tokens' values."""
    sampling, requests = {"max_new_tokens": 8, "ignore_eos": True, "temperature": 0}, []
    for prompts in batches():
        for done in engine.generate(
            input_ids=prompts,
            sampling_params=sampling,
            return_logprob=True,
            token_ids_logprob=WATCHED,
        ):
            steps = done["meta_info"]["output_token_ids_logprobs"]
            values = [[value for value, *_ in step] for step in steps]
            requests.append(list(zip(done["output_ids"], values, strict=True)))
    return requests


def our_kernels():
    files = Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.ttir")
    return sorted(str(path) for path in files if "/moe/kernels/" in path.read_text())


def main(first, second, options, out):
    import sglang
    from safetensors.torch import load_file

    engine, found = sglang.Engine(model_path=first, **OPTIONS | json.loads(options)), {}

    def record(stage):
        found[stage], found["kernels_after"] = log_probabilities(engine), our_kernels()
        Path(out).write_text(json.dumps(found))

    try:
        found["kernels_before"] = our_kernels()
        record("loaded")
        succeeded, message, *_ = engine.update_weights_from_disk(second)
        assert succeeded, message
        record("updated_from_disk")
        engine.begin_weight_update()
        tensors = load_file(Path(first) / "model.safetensors")
        succeeded, message = engine.update_weights_from_tensor(list(tensors.items()))
        assert succeeded, message
        engine.end_weight_update()
        record("updated_from_tensors")
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
