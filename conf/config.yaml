# The fields and their defaults are in tuner/config/schema.py.
defaults:
  - schema
  - model: null
  - hw: auto
  - dtype: bf16
  - _self_

hydra:
  job:
    name: tuner
    chdir: false
  run:
    dir: ${out}/logs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: ${out}/logs/${now:%Y-%m-%d_%H-%M-%S_%f}
  callbacks:
    summary:
      _target_: tuner.cli.sweep.SweepSummary
  job_logging:
    root:
      level: WARNING
  help:
    app_name: tuner
    template: |
      Finds the fastest tiles for an MoE layer, and writes the table that MoELayer, vLLM or SGLang
      reads.

        python -m tuner model=qwen3_235b dtype=fp8 tp=4            measure on this machine's GPU
        python -m tuner model=qwen3_235b hw=b200 dtype=fp8         predict for another GPU
        python -m tuner model=qwen3_235b --multirun tp=1,4,8       one job for each value
        python -m tuner hf_model=path/to/config.json target=vllm   write vLLM's file

      == Groups (model=NAME) ==

      $APP_CONFIG_GROUPS
      == Fields (name=value) ==

      $CONFIG
