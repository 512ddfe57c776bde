"""Programmatic dependent launch (PDL): a kernel starts while the one before is ending."""

import triton
import triton.language as tl


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait for the previous kernel's results, then let the next kernel start loading.

    In that order, so that the kernels after a pass's first GEMM may read the routing and the plan
    before their own wait: those were complete when the first GEMM let it start.
    """
    if OVERLAP:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;",
            "=r,~{memory}",
            [],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def admit_next(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start at once. A GEMM must not: see `await_inputs`."""
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1)
