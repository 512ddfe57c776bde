# The fields and their defaults are in tuner/config/schema.py.
defaults:
  - schema
  - model: null
  - hw: auto
  - dtype: auto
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
        check   Before deploying: say whether our back end takes a checkpoint, and how to serve it.
                On a GPU, also check its numbers and time it against the server's default.
        bench   Time this library's kernels against the installed peers.
        serve   Measure a whole model; with serve.engine=vllm or sglang, in real servers.

        python -m tuner mode=plan model=glm45 tp=8 hw=h200
        python -m tuner mode=check hf_model=Qwen/Qwen3-30B-A3B tp=4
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

      == Usual overrides (name=value) ==

        hf_model=PATH        A hub id, a folder or a config.json, in place of model=. It also gives
                             the format and the group size.
        model=, dtype=, hw=  A preset from the lists below. hw=auto is this machine's GPU.
        tp=N, ep=N           How many GPUs share each expert (tp), or share out the experts (ep).
        batch_sizes=1,64     Token counts, in place of 20 from 1 to 16384.
        passes=backward      Tune for training. passes=forward,backward tunes both.
        routing=skewed       Uneven load on the experts, or a file of recorded top-k ids.
        budget_s=60          End the job within this many seconds, and keep what is finished.
        max_trials=8         Time fewer tiles for each batch size.
        out=FOLDER           Where the results go; outputs by default.

      docs/tuner.md has the others, docs/benchmarks.md has bench.*, and docs/serving.md has serve.*.
      --cfg job prints every field's value, and --version the releases in use.

      == Presets ==

      $APP_CONFIG_GROUPS
