# One GPU of a GB200. Multiprocessors and cache are unconfirmed.
name: NVIDIA GB200
arch: sm_100
multiprocessors: 152
shared_memory: 232448
cache_bytes: 132120576
tb_per_s: 8.0
tflops: 2500
