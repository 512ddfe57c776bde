# int8 weights with a scale for each row; 16-bit activations
format: int8
