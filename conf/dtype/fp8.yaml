# fp8 weights in 128 x 128 blocks; activations quantised in groups of 128
format: fp8
