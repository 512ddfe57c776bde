# Instinct MI300X. The cache is the last level, shared by all dies.
name: AMD Instinct MI300X
arch: gfx942
multiprocessors: 304
shared_memory: 65536
cache_bytes: 268435456
tb_per_s: 5.3
tflops: 1307
