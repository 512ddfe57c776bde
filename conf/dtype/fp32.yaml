# float32 weights and activations
format: fp32
