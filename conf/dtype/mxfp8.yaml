# MXFP8 weights: e4m3, with a power of two for each 32; 16-bit activations
format: mxfp8
