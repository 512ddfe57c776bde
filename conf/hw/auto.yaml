# The GPU in this machine, listed here or not.
name: null
