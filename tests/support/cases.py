"""Inputs for the kernel tests, and the checks that they share.

On a GPU every distinct size, dtype and tile compiles a kernel, so tests keep to the default sizes
unless size is their subject.
"""

from dataclasses import dataclass, replace

import torch

import moe
from moe import reference
from moe.activations import ACTIVATIONS
from moe.functional import gather_experts
from moe.inputs import DIFFERENTIABLE, Routing, differentiable
from moe.kernels import passes
from moe.reference import relative_error
from moe.tiles.gpu import Gpu
from tests.support.fences import fenced

ON_GPU = torch.cuda.is_available()
HERE = Gpu.of(torch.device("cuda" if ON_GPU else "cpu"))
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The tests keep their own bounds, so that no change in the product can loosen them.
TOLERANCES = {
    "fp16": 0.001,
    "fp32": 1e-5,
    **dict.fromkeys(("bf16", "bf12", "int8", "int4", "mxfp4", "nvfp4", "mxfp8"), 0.008),
    **dict.fromkeys(("fp8", "fp8_channel", "fp8_tensor", "fp7", "mxfp4_a8", "int4_a8"), 0.06),
}


@dataclass(frozen=True)
class Case:
    x: torch.Tensor
    ids: torch.Tensor
    topk_weights: torch.Tensor
    gate_up: object
    down: object
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None
    activation: str
    interleaved: bool
    total_experts: int | None = None

    @property
    def routing(self):
        return Routing(self.ids, self.topk_weights)

    @property
    def experts(self):
        return gather_experts(self.gate_up, self.down, **self._options)

    @property
    def shape(self):
        return self.experts.shape(self.ids.shape[1])

    @property
    def tolerance(self):
        return TOLERANCES[self.experts.down.format.name]

    @property
    def floats(self):
        """The tensors that can have a gradient, by name."""
        tensors = {name: getattr(self, name, None) for name in DIFFERENTIABLE}
        return {name: t for name, t in tensors.items() if isinstance(t, torch.Tensor)}

    @property
    def _options(self):
        names = "activation", "gate_up_bias", "down_bias", "total_experts", "interleaved"
        return {name: getattr(self, name) for name in names}

    def run(self, function=moe.fused_experts, **options):
        inputs = self.x, self.gate_up, self.down, self.ids, self.topk_weights
        return function(*inputs, **self._options | options)

    def expected(self):
        return reference.forward(self.x, self.routing, self.experts)

    def trainable(self, names=DIFFERENTIABLE):
        floats = self.floats.items()
        return replace(self, **{n: t.detach().requires_grad_(n in names) for n, t in floats})

    def gradients(self, run, grad_out):
        """The gradients of `run(self)` for the tensors that require one."""
        leaves = {name: t for name, t in self.floats.items() if t.requires_grad}
        out = run(self)
        found = torch.autograd.grad(out, list(leaves.values()), grad_out.to(out.dtype))
        return dict(zip(leaves, found, strict=True))

    def run_tiles(self, tiles, gpu=HERE, saved=None):
        return passes.forward(self.x, self.routing, self.experts, tiles, gpu, saved)

    def train_tiles(self, forward, backward, grad_out, gpu=HERE):
        """The output and the gradients, on explicit tiles."""
        saved = passes.empty_saved(self.x, self.routing, self.experts)
        out = self.run_tiles(forward, gpu, saved)
        x, routing, experts = self.x, self.routing, self.experts
        wanted = differentiable(x, routing, experts)
        return out, passes.gradients(grad_out, x, saved, routing, experts, backward, gpu, wanted)


def make_case(
    device,
    tokens=5,
    hidden=64,
    inner=32,
    experts=4,
    top_k=2,
    *,
    format="bf16",
    activation="swiglu",
    bias=False,
    interleaved=False,
    routing="distinct",
):
    dtype = DTYPES.get(format, torch.bfloat16)

    def normal(*sizes):
        return torch.randn(sizes, device=device, dtype=dtype)

    def weight(rows, depth):
        values = normal(experts, rows, depth).mul_(depth**-0.5)
        if format in DTYPES:
            return values
        return moe.quantize(values * _block_sizes(values), format)

    rows = inner * (1 + ACTIVATIONS[activation].gated)
    return Case(
        normal(tokens, hidden),
        ROUTINGS[routing](tokens, top_k, experts).to(device, torch.int32),
        torch.rand(tokens, top_k, device=device) + 0.1,
        weight(rows, hidden),
        weight(hidden, inner),
        normal(experts, rows) if bias else None,
        normal(experts, hidden) if bias else None,
        activation,
        interleaved,
    )


def _block_sizes(values):
    """A different magnitude in every 128 x 128 block, so that a misplaced scale shows."""
    experts, rows, depth = values.shape
    sizes = 2 ** (2 * values.new_empty(experts, rows // 128 + 1, depth // 128 + 1).uniform_() - 1)
    return sizes.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :rows, :depth]


def _ragged(tokens, top_k, experts):
    """Expert 1 is idle, the others' shares fall steeply, and some slots are absent."""
    shares = 0.6 ** torch.arange(experts + 1.0)
    shares[min(1, experts)] = 0
    return torch.multinomial(shares, tokens * top_k, replacement=True).view(tokens, top_k)


def _absent(tokens, top_k, experts):
    ids = torch.randint(-2, experts + 2, (tokens, top_k))
    ids[0, 0] = 0
    return ids


ROUTINGS = {
    "distinct": lambda tokens, top_k, experts: torch.rand(tokens, experts).topk(top_k).indices,
    "duplicates": lambda tokens, top_k, experts: torch.randint(experts, (tokens, 1)).repeat(
        1, top_k
    ),
    "one_expert": lambda tokens, top_k, experts: torch.full((tokens, top_k), experts - 1),
    "absent": _absent,
    "ragged": _ragged,
}


def check_output(case, run=Case.run):
    """`run(case)` matches the reference, and reads and writes only what is its own."""
    with fenced():
        out = run(case)
    assert (out.shape, out.dtype) == (case.x.shape, case.x.dtype)
    assert relative_error(out, case.expected()) < case.tolerance
    return out


def check_gradients(case, found, grad_out, expected=Case.expected):
    wanted = case.gradients(expected, grad_out)
    assert found.keys() == wanted.keys()
    for name, gradient in found.items():
        assert (gradient.shape, gradient.dtype) == (wanted[name].shape, wanted[name].dtype), name
        # The saved pre-activation and the gradient itself are rounded too.
        assert relative_error(gradient, wanted[name]) < 2 * case.tolerance, name


def check_training(case, run=Case.run, expected=Case.expected):
    """The gradients of `run(case)` match those of `expected(case)`."""
    grad_out = torch.randn_like(case.x)
    with fenced():
        found = case.gradients(run, grad_out)
    check_gradients(case, found, grad_out, expected)
    return found


def check_tile_training(case, forward, backward, gpu=HERE):
    grad_out = torch.randn_like(case.x)
    with fenced():
        out, found = case.train_tiles(forward, backward, grad_out, gpu)
    assert relative_error(out, case.expected()) < case.tolerance
    check_gradients(case.trainable(), found, grad_out)
    return found
