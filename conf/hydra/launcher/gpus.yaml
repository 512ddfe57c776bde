# Spreads a multirun over this machine's GPUs, one job to a GPU at a time. Needs the joblib extra.
defaults:
  - joblib

n_jobs: ${gpu_count:}
batch_size: 1
