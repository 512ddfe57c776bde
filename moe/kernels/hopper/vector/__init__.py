"""Matrix-vector products on the tensor cores, for a few tokens.

The kernels do the work of `moe.kernels.vector`, and differ in two ways. Each thread issues all of a
step's loads before it uses any, whatever the compiler would prefer. And `mma.sync` multiplies the
dequantised pairs, which spares converting every weight to fp32.
"""
