# H20. The figures come from secondary sources.
name: NVIDIA H20
arch: sm_90
multiprocessors: 78
shared_memory: 232448
cache_bytes: 62914560
tb_per_s: 4.0
tflops: 148
