# int4 weights in groups of 128; 16-bit activations
format: int4
