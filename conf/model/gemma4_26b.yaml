# Gemma-4-26B-A4B
# Its routed experts, under an ordinary router.
hidden_size: 2816
intermediate_size: 704
num_experts: 128
top_k: 8
activation: geglu_tanh
