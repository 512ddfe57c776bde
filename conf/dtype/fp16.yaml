# float16 weights and activations
format: fp16
