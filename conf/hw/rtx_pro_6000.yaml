# RTX PRO 6000 Blackwell, Server Edition. For another edition, add hw.name= with its device name.
# Multiprocessors, cache and bandwidth are unconfirmed; the Workstation Edition has 1.792 TB/s.
name: NVIDIA RTX PRO 6000 Blackwell Server Edition
arch: sm_120
multiprocessors: 188
shared_memory: 101376
cache_bytes: 134217728
tb_per_s: 1.6
tflops: 468
