"""Keeps ptxas from delaying loads."""

import triton
import triton.language as tl


@triton.jit
def keep_loads_ahead() -> None:
    """End the basic block, on NVIDIA's GPUs, with a branch that is never taken.

    Within a block, ptxas moves loads down to their first use to save registers. A kernel that waits
    for memory then has few loads in flight, and how few changes with every compiler.
    """
    ASM: tl.constexpr = (
        "{.reg .pred p; mov.u32 $0, %dynamic_smem_size; setp.eq.s32 p, $0, -1; @p trap;}"
    )
    tl.inline_asm_elementwise(ASM, "=r,~{memory}", [], tl.int32, False, 1)
