# Qwen3-30B-A3B
hidden_size: 2048
intermediate_size: 768
num_experts: 128
top_k: 8
activation: swiglu
