"""The Triton kernels, each beside its launcher.

T tokens, H hidden size, I intermediate size, E experts, k experts per token. A pair is one
(token, slot) of the routing, numbered token * k + slot.
"""
