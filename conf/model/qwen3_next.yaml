# Qwen3-Next-80B-A3B
hidden_size: 2048
intermediate_size: 512
num_experts: 512
top_k: 10
activation: swiglu
shared_intermediate_size: 512
shared_gate: true
