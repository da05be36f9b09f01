"""Fusions: kernels for the memory-bound work between a train step's matmuls, which save passes over memory.

They are the counterparts of `megatron.core.fusions`. Each operation's file has its plain JAX form and its table of
backends, and its Pallas kernels are in the file whose name ends in `_triton`.
"""
