"""The targets that tune a server's own Triton kernel, and advise on its back ends."""
