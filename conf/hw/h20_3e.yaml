# H20-3e. Multiprocessors, cache and rates are unconfirmed.
name: NVIDIA H20-3e
arch: sm_90
multiprocessors: 78
shared_memory: 232448
cache_bytes: 62914560
tb_per_s: 4.8
tflops: 148
