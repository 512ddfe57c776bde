# H100 SXM
name: NVIDIA H100 80GB HBM3
arch: sm_90
multiprocessors: 132
shared_memory: 232448
cache_bytes: 52428800
tb_per_s: 3.35
tflops: 989
