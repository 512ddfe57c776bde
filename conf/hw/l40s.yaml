# L40S
name: NVIDIA L40S
arch: sm_89
multiprocessors: 142
shared_memory: 101376
cache_bytes: 100663296
tb_per_s: 0.864
tflops: 362
