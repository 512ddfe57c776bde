# e2m1 weights with a power of two for each 32; 16-bit activations
format: mxfp4
