# GeForce RTX 4090. The matrix rate is with fp32 accumulation.
name: NVIDIA GeForce RTX 4090
arch: sm_89
multiprocessors: 128
shared_memory: 101376
cache_bytes: 75497472
tb_per_s: 1.008
tflops: 165
