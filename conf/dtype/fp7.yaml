# block fp8 weights in seven bits; activations quantised in groups of 128
format: fp7
