"""The model families whose experts the back end leaves to vLLM. Nothing here imports vLLM."""


def family_refusal(model_type: str | None, on_sm100: bool) -> str | None:
    if model_type == "ergo":
        return "Ergo normalises each expert's output before their sum"
    if model_type == "flint" and on_sm100:
        return "Flint's decoding kernels read the experts in TRT-LLM's layout"
    return None
