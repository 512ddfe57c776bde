"""`serve.engine=sglang`: real SGLang servers, timed by SGLang's own serving benchmark."""
