# Mixtral-8x7B
hidden_size: 4096
intermediate_size: 14336
num_experts: 8
top_k: 2
activation: swiglu
