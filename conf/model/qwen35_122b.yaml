# Qwen3.5-122B-A10B
hidden_size: 3072
intermediate_size: 1024
num_experts: 256
top_k: 8
activation: swiglu
shared_intermediate_size: 1024
shared_gate: true
