# NVFP4 weights: e2m1, with an e4m3 scale for each 16; 16-bit activations
format: nvfp4
