# Qwen3.5-35B-A3B
hidden_size: 2048
intermediate_size: 512
num_experts: 256
top_k: 8
activation: swiglu
shared_intermediate_size: 512
shared_gate: true
