"""`vllm serve MODEL --moe-backend moe`, or `moe_bf12`."""
