"""All that calls or imitates vLLM and SGLang, for the targets and the benchmarks."""
