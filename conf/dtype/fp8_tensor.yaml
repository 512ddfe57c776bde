# fp8 weights with a scale for each expert; activations quantised by token, or statically
format: fp8_tensor
