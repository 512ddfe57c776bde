# bfloat16 weights and activations
format: bf16
