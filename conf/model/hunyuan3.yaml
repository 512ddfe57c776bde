# HunyuanImage-3.0
hidden_size: 4096
intermediate_size: 3072
num_experts: 64
top_k: 8
activation: swiglu
router_dtype: float32
shared_intermediate_size: 3072
