# fp8 weights with a scale for each row; activations quantised by token
format: fp8_channel
