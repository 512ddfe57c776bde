"""`serve.engine=transformers`: one model in this process, timed through `generate`."""
