"""`serve.engine=vllm`: real `vllm serve` processes, timed by `vllm bench serve`."""
