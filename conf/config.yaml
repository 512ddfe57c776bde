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
    dir: ${log_folder:${out}}/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: ${log_folder:${out}}/${now:%Y-%m-%d_%H-%M-%S_%f}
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
        python -m tuner model=qwen3_235b dtype=fp8 hw=b200         predict for another GPU
        python -m tuner hf_model=Qwen/Qwen3-30B-A3B                a hub id, folder or config.json
        python -m tuner model=qwen3_235b --multirun tp=1,4,8       one job for each value

      == Modes (mode=NAME) ==

        tune    Search, and write the table and a report under out=. This is the default.
        plan    Print one GPU's share of the layer and the file's name. It needs no GPU.
        bench   Time this library's kernels against the installed peers.
        serve   Measure a whole model; with serve.engine=vllm, in a real `vllm serve`.

        python -m tuner mode=plan model=glm45 tp=8 hw=h200
        python -m tuner mode=bench model=qwen3_30b batch_sizes=1,64,4096
        python -m tuner mode=serve serve.engine=vllm model=qwen3_30b

      == Targets (target=NAME) ==

        moe     This library's kernels, as MoELayer and `vllm serve --moe-backend moe` run them.
                This is the default.
        vllm    vLLM's Triton kernel. The job then times vLLM's default back end and ours too, and
                ends with the `vllm serve` line for the fastest.
        sglang  SGLang's Triton kernel.

        python -m tuner model=glm45 tp=8 target=vllm

      == Pasting a server's warning ==

      If vLLM or SGLang logs "Config file not found at ...", paste that line, or the file's name,
      in quotes. The flags of vLLM's benchmark_moe.py work too.

        python -m tuner 'E=16,N=3072,device_name=NVIDIA_A100-SXM4-80GB.json'
        python -m tuner --model Qwen/Qwen3-30B-A3B --tp-size 2 --tune

      == Groups (model=NAME) ==

      $APP_CONFIG_GROUPS
      == Fields (name=value) ==

      $CONFIG
