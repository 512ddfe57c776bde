"""Compiles passes for a GPU that is absent, and prints one JSON line for each.

    python -m tests.kernels.compile_check sm_90 defaults kinds hints routing

It needs a process of its own, since Triton cannot both interpret and compile in one.
"""

import json
import sys
from dataclasses import replace

import torch

import moe
from moe.inputs import Rule
from moe.kernels.route import route, route_tokens
from moe.runtime.compile import compile_only
from moe.tiles.candidates import hint_variants
from moe.tiles.ranking import default_tiles
from moe.tiles.shape import PASSES
from tests.support.cases import make_case
from tests.support.tiles import GPUS, covering, kind, usable


def meta_case(tokens, format, gpu):
    case = make_case("meta", tokens, 2048, 768, 32, 4)
    if format == "bf16":
        return case

    def quantized(weight):
        experts, rows, depth = weight.shape
        scales = torch.empty(experts, rows // 128, depth // 128, device="meta")
        return moe.QuantizedWeight(weight.to(gpu.fp8_dtype), scales, format)

    return replace(case, gate_up=quantized(case.gate_up), down=quantized(case.down))


def defaults(gpu):
    """What an untuned layer runs, for decoding, a batch, a long prompt and training."""
    for format, tokens in (("bf16", 1), ("fp8", 64), ("fp8", 8192)):
        case = meta_case(tokens, format, gpu)
        yield build(case, default_tiles(case.shape, tokens, gpu), gpu)
    case = meta_case(8192, "bf16", gpu)
    forward, backward = (default_tiles(case.shape, 8192, gpu, name) for name in PASSES)
    yield build(case, forward | backward, gpu)


def kinds(gpu):
    """Each kind of kernel, in each GEMM that has it."""
    for format in ("bf16", "fp8"):
        case = meta_case(2, format, gpu)
        for tiles in covering(case.shape, 2, gpu, "forward", kind):
            yield build(case, tiles, gpu)
    case = meta_case(2, "bf16", gpu)
    forward = covering(case.shape, 2, gpu, "forward", kind)
    for index, backward in enumerate(covering(case.shape, 2, gpu, "backward", kind)):
        yield build(case, forward[index] | backward, gpu)


def hints(gpu):
    """Each hint on loads that are not pipelined, since a pipeline drops them."""
    case = meta_case(2, "bf16", gpu)
    tile = replace(usable("down", case.shape, 2, gpu)[0], num_stages=1, tma=False)
    for hinted in hint_variants(tile):
        yield build(case, {"up": tile, "down": hinted}, gpu)


def routing(gpu):
    """The router's kernels, plain and with every option."""
    logits = torch.empty(3, 160, device="meta")
    x, weight = torch.empty(3, 512, device="meta").bfloat16(), logits.new_empty(160, 512)
    grouped, padding = Rule(8, "sigmoid", True, 2.5, 8, 4), x[:, :1].bool()
    for launcher, *arguments in (
        (route, logits.bfloat16(), None, Rule(8)),
        (route_tokens, x, None, weight.bfloat16(), None, None, torch.bfloat16, 0.0, Rule(8)),
        (route_tokens, x[:1], None, weight, None, None, torch.float32, 0.0, Rule(8)),
        (route_tokens, x, padding, weight, logits[0], logits[0], torch.float32, 30.0, grouped),
    ):
        with compile_only(gpu) as kernels:
            launcher(*arguments, gpu)
        yield {"shared": [kernel.metadata.shared for kernel in kernels]}


def build(case, tiles, gpu):
    with compile_only(gpu) as kernels:
        if len(tiles) == len(PASSES["forward"]):
            case.run_tiles(tiles, gpu)
        else:
            case.train_tiles(tiles, tiles, case.x, gpu)
    assembly = "".join(kernel.asm["amdgcn" if gpu.is_amd else "ptx"] for kernel in kernels)
    return {
        "tiles": {name: str(tile) for name, tile in tiles.items()},
        "shared": [kernel.metadata.shared for kernel in kernels],
        "hints": [h for h in (".ca", ".cg", "evict_first", "evict_last") if _loads(assembly, h)],
    }


def _loads(assembly, hint):
    return any("ld.global" in line and hint in line for line in assembly.splitlines())


SELECTIONS = {select.__name__: select for select in (defaults, kinds, hints, routing)}

if __name__ == "__main__":
    target = GPUS[sys.argv[1]]
    for name in sys.argv[2:]:
        for built in SELECTIONS[name](target):
            print(json.dumps({"selection": name} | built), flush=True)
