# H200
name: NVIDIA H200
arch: sm_90
multiprocessors: 132
shared_memory: 232448
cache_bytes: 62914560
tb_per_s: 4.8
tflops: 989
