# The checkpoint's format under hf_model=, and otherwise bf16
format: null
