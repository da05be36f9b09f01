"""Mamba-2's selective scan (Dao and Gu, 2024): state = exp(log_decay) state + outer(x, b), and y = state @ c.

This is the counterpart of `mamba_chunk_scan_combined` in mamba_ssm. `backends.py` is the entry point, and picks between
plain XLA and the Pallas kernels. The state is reset before each token that the argument `starts` marks as the first of
a document.

Array names end in their dimensions: B batch, S sequence, T tokens of the flattened batch, H heads, P a head's channels,
N the state's size, G the groups of heads that share b and c, R the heads of a group (in a kernel, a warpgroup's rows),
C chunks, and Q the tokens of one.
"""
