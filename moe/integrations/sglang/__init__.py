"""Our kernels as a back end of SGLang: `--moe-runner-backend moe`."""
