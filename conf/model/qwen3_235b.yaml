# Qwen3-235B-A22B
hidden_size: 4096
intermediate_size: 1536
num_experts: 128
top_k: 8
activation: swiglu
