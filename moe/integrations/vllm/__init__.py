"""`vllm serve MODEL --moe-backend moe`, or `moe_bf12`, `moe_fp7` or `moe_a8`."""
