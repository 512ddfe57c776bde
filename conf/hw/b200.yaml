# B200
name: NVIDIA B200
arch: sm_100
multiprocessors: 148
shared_memory: 232448
cache_bytes: 132644864
tb_per_s: 7.7
tflops: 2250
