# bf16 weights packed in 12 bits; bf16 activations
format: bf12
