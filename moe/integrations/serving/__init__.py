"""What the back ends for vLLM and SGLang share. Nothing here imports either server."""

PLAIN, BF12, FP7, A8 = NAMES = ("moe", "moe_bf12", "moe_fp7", "moe_a8")
