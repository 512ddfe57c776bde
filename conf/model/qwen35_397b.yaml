# Qwen3.5-397B-A17B
hidden_size: 4096
intermediate_size: 1024
num_experts: 512
top_k: 10
activation: swiglu
shared_intermediate_size: 1024
shared_gate: true
