"""Fused kernels for attention, MoE experts, Mamba's scan and FP8 matmuls, each with a plain reference.

Each operation is a folder, whose `backends.py` has its table of backends. `select.py` chooses among them.
"""
