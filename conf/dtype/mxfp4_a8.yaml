# mxfp4's weights; fp8 activations in groups of 128
format: mxfp4_a8
