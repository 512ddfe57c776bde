# A100 SXM, 80 GB
name: NVIDIA A100-SXM4-80GB
arch: sm_80
multiprocessors: 108
shared_memory: 166912
cache_bytes: 41943040
tb_per_s: 2.039
tflops: 312
