# Submits each job of a multirun to Slurm, with one GPU. Needs the slurm extra.
defaults:
  - submitit_slurm

name: moe-tuner
gpus_per_node: 1
cpus_per_task: 16  # They compile the candidates.
mem_gb: 64
timeout_min: 30
max_num_timeout: 2  # A job that runs out of time is queued again, and resumes from its journal.
