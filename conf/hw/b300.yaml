# One GPU of an HGX B300. Multiprocessors and cache are taken from the B200, and are unconfirmed.
name: NVIDIA B300 SXM6 AC
arch: sm_103
multiprocessors: 148
shared_memory: 232448
cache_bytes: 132644864
tb_per_s: 7.7
tflops: 2250
