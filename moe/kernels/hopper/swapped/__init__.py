"""The GEMM with the weights on the register side of the matrix instruction.

Packed weights reach shared memory as they are stored, and consumers widen them in registers. The
tokens take the instruction's other side, whose length is free: a block with few rows costs little.
"""
