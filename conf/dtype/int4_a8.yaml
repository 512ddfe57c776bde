# int4's weights; fp8 activations in groups of 128
format: int4_a8
