# gpt-oss-120b
hidden_size: 2880
intermediate_size: 2880
num_experts: 128
top_k: 4
activation: swiglu_clamped
router_bias: true
expert_bias: true
