"""vLLM's expert back ends other than its Triton kernel, called as it calls them but with no engine.

Each module has the two functions of a `Peer`.
"""
