# MiniMax-M2
hidden_size: 3072
intermediate_size: 1536
num_experts: 256
top_k: 8
activation: swiglu
scoring: sigmoid
selection_bias: true
