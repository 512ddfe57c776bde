# GB10 (DGX Spark). The matrix rate is an eighth of the quoted sparse fp4 rate, and is unconfirmed.
name: NVIDIA GB10
arch: sm_121
multiprocessors: 48
shared_memory: 101376
cache_bytes: 25165824
tb_per_s: 0.273
tflops: 125
